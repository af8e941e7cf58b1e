# To FP8, with a scale for each op.tile.
family: quantisation
extras: [triton]
