# The time in which the GPU runs the call's kernels, from CUPTI.
name: kernel
