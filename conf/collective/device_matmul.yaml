# No communication: every rank multiplies matrices, and slow ones are named.
family: collective
kind: matmul
