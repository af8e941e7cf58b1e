# HSDP: shard within groups of ranks, and replicate across the groups.
name: hsdp
replicate: 2
shard: auto
