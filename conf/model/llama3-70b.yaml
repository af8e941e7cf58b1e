# Llama 3.1 70B.
family: decoder
layers: 80
width: 8192
heads: 64
mlp_width: 28672
vocab_size: 128256
max_seq_len: 131072
kv_heads: 8
rope_theta: 500000
rope_stretch: 8
