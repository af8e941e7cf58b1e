"""Collectives, and two tests of the devices between which they run."""
