# FlagGems' Triton kernels in place of torch's.
name: flaggems
