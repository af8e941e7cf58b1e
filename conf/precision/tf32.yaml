# float32 with TF32 matmuls and convolutions.
name: tf32
