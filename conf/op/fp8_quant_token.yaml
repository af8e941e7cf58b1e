# To FP8, with a scale for each row.
family: quantisation
tile: [1, 0]
extras: [triton]
