#!/bin/bash
#SBATCH --job-name=orchestrator
#SBATCH --partition=big
#SBATCH --account="my lab"
#SBATCH --time=1:30:00
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=h100:8
#SBATCH --array=0-2,5%2
#SBATCH --output=/runs/50%%/logs/slurm-%A_%a.out
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --exclusive
#SBATCH --mail-type=END,FAIL

set -e
cd /
module load cuda
source env/bin/activate

exec srun --kill-on-bad-exit=1 --export=ALL '--container-image=images#pytorch:26' \
    python3 -P -m orchestrator \
    resume /runs/50% --part "$SLURM_ARRAY_TASK_ID/6"
