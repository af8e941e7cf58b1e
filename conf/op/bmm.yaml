# A batch of matrix products.
family: matmul
kind: bmm
extras: [flaggems]
