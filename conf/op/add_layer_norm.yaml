# LayerNorm of x + residual, and that sum.
family: norm
kind: add_layer_norm
extras: [triton]
