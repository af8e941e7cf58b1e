# FP8 quantisation with one scale per token.
family: quantisation
tile: [1, 0]
extras: [triton]
