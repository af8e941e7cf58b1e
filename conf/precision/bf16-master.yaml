# bfloat16 weights and gradients, and an optimizer that updates float32 master weights.
name: bf16-master
