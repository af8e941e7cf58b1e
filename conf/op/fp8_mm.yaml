# FP8 matmul with per-tensor scales.
family: matmul
kind: fp8_mm
second: column_major
