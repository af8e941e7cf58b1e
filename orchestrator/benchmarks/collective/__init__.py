"""Collectives, and matmul and copy tests of each device."""
