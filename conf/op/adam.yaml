# One Adam optimizer step.
family: optimizer
algorithm: adam
fused: true
