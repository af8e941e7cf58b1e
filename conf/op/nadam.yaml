# One NAdam optimizer step.
family: optimizer
algorithm: nadam
