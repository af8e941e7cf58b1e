# The older FullyShardedDataParallel wrapper.
name: fsdp1
