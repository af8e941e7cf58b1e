# One Adamax optimizer step.
family: optimizer
algorithm: adamax
