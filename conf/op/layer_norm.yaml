# LayerNorm over the last dimension.
family: norm
kind: layer_norm
extras: [liger, flaggems]
