# float32 throughout, with TF32 off.
name: fp32
