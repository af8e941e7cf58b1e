# One step of adadelta.
family: optimizer
algorithm: adadelta
