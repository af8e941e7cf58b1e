# One RMSprop optimizer step.
family: optimizer
algorithm: rmsprop
