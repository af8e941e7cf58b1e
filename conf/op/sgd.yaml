# One SGD optimizer step.
family: optimizer
algorithm: sgd
fused: true
