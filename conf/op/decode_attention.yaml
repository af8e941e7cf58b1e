# Decode attention: one query token over a KV cache.
family: attention
kind: decode
causal: false
extras: [flashinfer]
