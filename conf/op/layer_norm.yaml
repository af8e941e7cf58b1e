# LayerNorm over the last dimension.
family: norm
kind: layer_norm
extras: [triton, liger, flaggems]
