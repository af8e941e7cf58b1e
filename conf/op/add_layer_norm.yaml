# Residual add and LayerNorm. Returns the normalised output and the sum.
family: norm
kind: add_layer_norm
extras: [triton]
