# silu(a) * b.
family: glu
gate: silu
extras: [liger, flaggems, flashinfer]
