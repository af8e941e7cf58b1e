# bfloat16 weights, gradients and optimizer state.
name: bf16
