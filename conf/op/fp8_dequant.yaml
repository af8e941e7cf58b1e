# Back from FP8, with a scale for each op.tile.
family: quantisation
direction: dequantise
