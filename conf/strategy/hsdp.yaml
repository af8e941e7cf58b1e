# FSDP inside groups of ranks, with a copy of the model in each group.
name: hsdp
replicate: 2
shard: auto
