# A language model's head and its loss.
family: loss
kind: linear_cross_entropy
extras: [triton, triton_fp32, liger]
