# fully_shard: weights, gradients and optimizer state are sharded.
name: fsdp
