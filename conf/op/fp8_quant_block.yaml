# FP8 quantisation with one scale per 128 x 128 block.
family: quantisation
tile: [128, 128]
extras: [triton]
