"""Carries out a run in its folder: here, or as a Slurm job."""
