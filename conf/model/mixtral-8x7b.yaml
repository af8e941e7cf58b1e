# Mixtral 8x7B: eight experts with top-2 routing.
family: decoder
layers: 32
width: 4096
heads: 32
mlp_width: 14336
vocab_size: 32000
max_seq_len: 32768
kv_heads: 8
mlp: moe
rope_theta: 1000000
