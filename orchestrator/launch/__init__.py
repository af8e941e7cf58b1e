"""Starts ranks, watches them and says which one failed. Never imports torch."""
