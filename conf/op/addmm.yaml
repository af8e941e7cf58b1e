# Matmul plus a matrix (torch.addmm).
family: matmul
kind: addmm
extras: [flaggems]
