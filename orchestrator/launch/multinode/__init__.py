"""Runs on several nodes, or in processes that the user's own launcher started."""
