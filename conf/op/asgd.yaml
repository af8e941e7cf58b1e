# One ASGD optimizer step.
family: optimizer
algorithm: asgd
