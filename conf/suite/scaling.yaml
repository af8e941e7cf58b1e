# How does it scale? The same batch on each of 1 to 64 ranks, as far as there are devices.
settings:
  model: gpt2
  oversubscribe: false
matrix:
  strategy: [ddp, fsdp]
  world_size: [1, 2, 4, 8, 16, 32, 64]
