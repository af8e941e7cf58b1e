# One RAdam optimizer step.
family: optimizer
algorithm: radam
