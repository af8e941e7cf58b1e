# BART's self-attention with its four projections.
family: layer
kind: bart_attention
