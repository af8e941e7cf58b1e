# What saves memory, and at what cost in time? Checkpointing, compiling and sharding.
settings:
  model: gpt2
matrix:
  strategy: [ddp, fsdp]
  executor: [eager, compile]
  checkpointing: [none, selective, full]
