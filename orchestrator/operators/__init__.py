"""Measures operators inside a worker, or in the process of a caller of `bench`."""
