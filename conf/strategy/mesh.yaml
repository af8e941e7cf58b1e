# A device mesh with any combination of degrees. FSDP shards over the remaining ranks.
name: mesh
shard: auto
