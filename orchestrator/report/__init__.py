"""Results as an HTML page, and as files for other programs."""
