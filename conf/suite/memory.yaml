# Memory savings and time cost of activation checkpointing, compilation and sharding.
settings:
  model: gpt2
matrix:
  strategy: [ddp, fsdp]
  executor: [eager, compile]
  checkpointing: [none, selective, full]
