# Attention of one new token over a cache.
family: attention
kind: decode
causal: false
extras: [flashinfer]
