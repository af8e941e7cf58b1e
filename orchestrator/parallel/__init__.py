"""Parallel strategies: their specs, and one module for each technique."""
