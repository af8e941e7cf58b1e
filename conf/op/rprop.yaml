# One step of rprop.
family: optimizer
algorithm: rprop
