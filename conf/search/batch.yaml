# The largest batch that fits.
name: batch
