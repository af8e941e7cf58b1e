# Llama 3.1 8B.
family: decoder
layers: 32
width: 4096
heads: 32
mlp_width: 14336
vocab_size: 128256
max_seq_len: 131072
kv_heads: 8
rope_theta: 500000
rope_stretch: 8
