# Residual add and RMSNorm. Returns the normalised output and the sum.
family: norm
kind: add_rms_norm
extras: [triton, liger]
