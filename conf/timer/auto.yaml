# The kernel timer on a GPU, the wall timer on the CPU.
name: auto
