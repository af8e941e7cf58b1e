# One Rprop optimizer step.
family: optimizer
algorithm: rprop
