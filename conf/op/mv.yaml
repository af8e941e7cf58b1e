# Matrix times vector.
family: matmul
kind: mv
extras: [flaggems]
