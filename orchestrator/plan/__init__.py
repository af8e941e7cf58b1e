"""From a command's configs to the tasks that are left to run."""
