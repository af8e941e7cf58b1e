# ZeRO-1: DDP with the optimizer state sharded over the ranks.
name: zero1
