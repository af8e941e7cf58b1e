# 2-D parallelism: tensor parallelism on the inner mesh dimension, FSDP on the outer.
name: fsdp_tp
shard: auto
tensor: 2
