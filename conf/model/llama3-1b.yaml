# Llama 3.2 1B.
family: decoder
layers: 16
width: 2048
heads: 32
mlp_width: 8192
vocab_size: 128256
max_seq_len: 131072
kv_heads: 8
tied: true
rope_theta: 500000
rope_stretch: 32
