"""The Hydra front end: from a command line and YAML files to a typed config."""
