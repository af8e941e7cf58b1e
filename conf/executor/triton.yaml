# The project's Triton kernels: norms, activations, RoPE, the fused loss and more.
name: triton
