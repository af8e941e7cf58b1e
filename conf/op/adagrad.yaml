# One Adagrad optimizer step.
family: optimizer
algorithm: adagrad
fused: true
