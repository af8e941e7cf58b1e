# Qwen3 1.7B.
family: decoder
layers: 28
width: 2048
heads: 16
kv_heads: 8
head_dim: 128
mlp_width: 6144
vocab_size: 151936
max_seq_len: 40960
rope_theta: 1000000
norm_eps: 1.0e-6
qk_norm: true
tied: true
