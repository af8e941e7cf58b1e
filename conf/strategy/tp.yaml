# Tensor parallelism, with sequence-parallel norms and a parallel loss.
name: tp
tensor: auto
