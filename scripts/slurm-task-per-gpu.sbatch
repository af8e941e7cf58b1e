#!/bin/bash
# One task for each GPU, so that Slurm binds every rank to its own cores.
#   sbatch --nodes=4 scripts/slurm-task-per-gpu.sbatch +suite=scaling
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Activate your environment here.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
# Consecutive tasks share a socket, as consecutive GPUs usually do.
srun --distribution=block:block python -m orchestrator "$@"
