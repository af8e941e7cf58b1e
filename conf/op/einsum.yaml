# A contraction of two tensors: op.equation.
family: matmul
kind: einsum
