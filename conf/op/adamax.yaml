# One step of adamax.
family: optimizer
algorithm: adamax
