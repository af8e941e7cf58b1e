# Run on this machine, or within the srun or torchrun job that started the command.
name: local
