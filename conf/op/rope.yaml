# Rotary embedding of queries and keys.
family: rope
extras: [liger, flashinfer]
