# ReGLU: relu(a) * b.
family: glu
gate: relu
