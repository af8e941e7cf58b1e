# float32 with TF32 matrix products and convolutions.
name: tf32
