# A two-layer mixture of experts for smoke tests.
family: decoder
layers: 2
width: 64
heads: 4
mlp_width: 96
vocab_size: 2048
max_seq_len: 8192
kv_heads: 2
mlp: moe
experts: 4
