# Cross entropy from logits.
family: loss
kind: cross_entropy
extras: [triton, triton_late, liger, flaggems]
