# FSDP1, the FullyShardedDataParallel wrapper.
name: fsdp1
