# Any combination of degrees. FSDP takes the ranks that the others leave.
name: mesh
shard: auto
