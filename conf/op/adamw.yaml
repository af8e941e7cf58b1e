# One step of adamw.
family: optimizer
algorithm: adamw
fused: true
