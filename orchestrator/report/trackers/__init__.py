"""Exports to experiment trackers. Each module imports its client only when it exports."""
