# Find the largest batch size that fits in memory.
name: batch
