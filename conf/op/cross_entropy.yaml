# Cross entropy of logits.
family: loss
kind: cross_entropy
extras: [triton, liger, flaggems]
