# Time and memory of DDP, ZeRO-2 and ZeRO-3 at the same batch size.
settings:
  model: gpt2
  replicates: 3
matrix:
  strategy: [ddp, fsdp]
  strategy.reshard_after_forward: [false, true]
