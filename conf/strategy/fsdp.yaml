# FSDP2 (fully_shard): shards weights, gradients and optimizer state.
name: fsdp
