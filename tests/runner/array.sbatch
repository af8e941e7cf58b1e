#!/bin/bash
#SBATCH --job-name=orchestrator
#SBATCH --partition=big
#SBATCH --account="my lab"
#SBATCH --time=1:30:00
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=h100:8
#SBATCH --mem=0
#SBATCH --signal=B:USR1@30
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

# Requeue near the time limit, unless the job has finished no case and so never would.
records() { cat /runs/50%/shards/$SLURM_ARRAY_TASK_ID.jsonl 2>/dev/null | wc -l || true; }
at_start=$(records)
trap '(($(records) > at_start)) && scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID || true' USR1

srun --kill-on-bad-exit=1 --export=ALL --cpu-bind=none '--container-image=images#pytorch:26' \
    python3 -P -m orchestrator \
    resume /runs/50% --part "$SLURM_ARRAY_TASK_ID/6" &
# A signal ends the first wait.
wait $! || wait $!
