# Writes an sbatch script and submits it. A sweep becomes a job array.
name: slurm
