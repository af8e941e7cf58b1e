# Tensor parallelism, with sequence parallelism and loss parallelism.
name: tp
tensor: auto
