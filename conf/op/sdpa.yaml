# Attention, on every back end.
family: attention
extras: [flashinfer]
