# Scaled dot-product attention, on each backend.
family: attention
extras: [flashinfer]
