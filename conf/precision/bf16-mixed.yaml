# bfloat16 autocast over float32 weights.
name: bf16-mixed
