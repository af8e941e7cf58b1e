# Matrix product of FP8 operands with one scale each.
family: matmul
kind: fp8_mm
second: column_major
