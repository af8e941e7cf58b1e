# One step of rmsprop.
family: optimizer
algorithm: rmsprop
