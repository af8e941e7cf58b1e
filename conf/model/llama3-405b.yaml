# Llama 3.1 405B.
family: decoder
layers: 126
width: 16384
heads: 128
mlp_width: 53248
vocab_size: 128256
max_seq_len: 131072
kv_heads: 8
rope_theta: 500000
rope_stretch: 8
