# RMSNorm over the last dimension.
family: norm
kind: rms_norm
extras: [liger, flaggems, flashinfer]
