# Batched matmul.
family: matmul
kind: bmm
extras: [flaggems]
