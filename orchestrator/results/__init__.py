"""Typed records, the metric table, warnings, the results folder and statistics."""
