# GPU time of the call's kernels, from CUPTI.
name: kernel
