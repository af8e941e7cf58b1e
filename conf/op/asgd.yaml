# One step of asgd.
family: optimizer
algorithm: asgd
