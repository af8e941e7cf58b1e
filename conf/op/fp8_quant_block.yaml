# To FP8, with a scale for each 128 x 128 block.
family: quantisation
tile: [128, 128]
extras: [triton]
