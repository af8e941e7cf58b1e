# One step of radam.
family: optimizer
algorithm: radam
