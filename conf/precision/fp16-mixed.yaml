# float16 autocast with float32 weights and loss scaling.
name: fp16-mixed
