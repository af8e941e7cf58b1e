# torch.einsum of two tensors, given by op.equation.
family: matmul
kind: einsum
