# Matrix-vector multiplication.
family: matmul
kind: mv
extras: [flaggems]
