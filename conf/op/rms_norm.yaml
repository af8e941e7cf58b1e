# RMSNorm over the last dimension.
family: norm
kind: rms_norm
extras: [triton, liger, flaggems, flashinfer]
