# FP8 quantisation with one scale per op.tile.
family: quantisation
extras: [triton]
