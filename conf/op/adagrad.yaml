# One step of adagrad.
family: optimizer
algorithm: adagrad
fused: true
