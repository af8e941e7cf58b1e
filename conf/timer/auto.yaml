# kernel on a GPU, wall on the CPU.
name: auto
