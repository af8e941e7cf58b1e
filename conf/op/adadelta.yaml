# One Adadelta optimizer step.
family: optimizer
algorithm: adadelta
