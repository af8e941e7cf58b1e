"""Which of two sides is faster, and whether that fails a CI gate."""
