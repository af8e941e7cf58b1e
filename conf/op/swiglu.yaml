# SwiGLU: silu(a) * b.
family: glu
gate: silu
extras: [triton, liger, flaggems, flashinfer]
