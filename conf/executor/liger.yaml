# Liger's norms, activations, RoPE and fused loss.
name: liger
