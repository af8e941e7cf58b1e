"""The user's own training script, measured as it is."""
