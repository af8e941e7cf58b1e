# Rotary position embedding (RoPE) of queries and keys.
family: rope
extras: [triton, liger, flashinfer]
