# FP8 dequantisation with one scale per op.tile.
family: quantisation
direction: dequantise
