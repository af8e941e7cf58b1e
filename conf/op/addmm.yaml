# Matrix plus matrix times matrix.
family: matmul
kind: addmm
extras: [flaggems]
