# The project's Triton kernels for norms, activations, RoPE, attention, the fused loss and AdamW.
name: triton
