# Rotary embedding of queries and keys.
family: rope
extras: [triton, liger, flashinfer]
