# Matmul of two matrices.
family: matmul
kind: mm
extras: [flaggems]
