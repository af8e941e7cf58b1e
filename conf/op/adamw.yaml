# One AdamW optimizer step.
family: optimizer
algorithm: adamw
fused: true
