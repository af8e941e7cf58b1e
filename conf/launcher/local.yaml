# Here: on this machine, or in the srun or torchrun that started the command.
name: local
