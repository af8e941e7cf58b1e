# Matrix times matrix.
family: matmul
kind: mm
extras: [flaggems]
