# bfloat16 autocast with float32 weights.
name: bf16-mixed
