"""Starts ranks with torchrun, monitors them and says which one failed."""
