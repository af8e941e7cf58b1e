# One step of nadam.
family: optimizer
algorithm: nadam
