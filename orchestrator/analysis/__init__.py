"""From raw samples to figures, frames and tables. Never imports torch."""
