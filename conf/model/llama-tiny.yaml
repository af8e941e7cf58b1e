# A two-layer Llama for trying things out.
family: decoder
layers: 2
width: 64
heads: 4
mlp_width: 192
vocab_size: 2048
max_seq_len: 8192
kv_heads: 2
