# GeGLU: gelu(a) * b.
family: glu
gate: gelu
extras: [triton, liger, flaggems, flashinfer]
