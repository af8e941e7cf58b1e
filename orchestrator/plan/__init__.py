"""From a command line to a case: typed config, rules and defaults. Never imports torch."""
