# gelu(a) * b.
family: glu
gate: gelu
extras: [liger, flaggems, flashinfer]
