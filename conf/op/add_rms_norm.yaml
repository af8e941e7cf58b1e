# RMSNorm of x + residual, and that sum.
family: norm
kind: add_rms_norm
extras: [triton, liger]
