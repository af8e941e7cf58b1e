# A two-layer Llama for smoke tests.
family: decoder
layers: 2
width: 64
heads: 4
mlp_width: 192
vocab_size: 2048
max_seq_len: 8192
kv_heads: 2
