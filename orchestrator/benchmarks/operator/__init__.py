"""Variants of one operator, checked for correctness and timed in interleaved rounds."""
