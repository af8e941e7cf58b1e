# The LM head's linear layer followed by cross entropy.
family: loss
kind: linear_cross_entropy
extras: [triton, triton_fp32, liger]
