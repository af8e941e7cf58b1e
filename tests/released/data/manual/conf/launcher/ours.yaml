# DIR/launcher/ours.yaml, used as --config-dir DIR launcher=ours
defaults: [slurm]
partition: gpu
gpus_per_node: 8
setup:
  - module load cuda
  - export TMPDIR=/scratch/$USER   # in a file, write ${NAME} as \${NAME}
