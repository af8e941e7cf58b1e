# One step of sgd.
family: optimizer
algorithm: sgd
fused: true
