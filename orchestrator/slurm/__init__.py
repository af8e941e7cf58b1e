"""Slurm, both ways: the job that this process is in, and the jobs that it submits."""
