# Write an sbatch script and submit it. A sweep becomes a job array.
name: slurm
