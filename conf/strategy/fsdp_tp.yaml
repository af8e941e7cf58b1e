# Tensor parallelism inside, FSDP outside.
name: fsdp_tp
shard: auto
tensor: 2
