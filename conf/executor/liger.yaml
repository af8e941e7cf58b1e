# Liger's kernels for norms, activations, RoPE and the fused loss.
name: liger
