# What does sharding cost and save? DDP, ZeRO-2 and ZeRO-3 on the same batch.
settings:
  model: gpt2
  replicates: 3
matrix:
  strategy: [ddp, fsdp]
  strategy.reshard_after_forward: [false, true]
