# Weak scaling of DDP and FSDP from 1 to 64 ranks, up to the number of devices.
one_allocation: true
settings:
  model: gpt2
  oversubscribe: false
matrix:
  strategy: [ddp, fsdp]
  world_size: [1, 2, 4, 8, 16, 32, 64]
