# One step of adam.
family: optimizer
algorithm: adam
fused: true
