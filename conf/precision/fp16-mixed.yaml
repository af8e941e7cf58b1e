# float16 autocast over float32 weights, with loss scaling.
name: fp16-mixed
