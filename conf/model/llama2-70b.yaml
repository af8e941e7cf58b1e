# Llama 2 70B.
family: decoder
layers: 80
width: 8192
heads: 64
mlp_width: 28672
vocab_size: 32000
max_seq_len: 4096
kv_heads: 8
