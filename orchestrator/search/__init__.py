"""Searches, which choose each case from the results so far."""
