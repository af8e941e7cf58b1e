#!/bin/bash
# One task on each node, which starts a rank for each of its GPUs.
#   sbatch --nodes=4 scripts/slurm-task-per-node.sbatch +model=gpt2-xl +strategy=fsdp
#SBATCH --job-name=orchestrator
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Activate your environment here.
srun --cpu-bind=none python -m orchestrator "$@"
