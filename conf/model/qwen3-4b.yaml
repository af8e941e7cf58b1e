# Qwen3 4B.
family: decoder
layers: 36
width: 2560
heads: 32
kv_heads: 8
head_dim: 128
mlp_width: 9728
vocab_size: 151936
max_seq_len: 40960
rope_theta: 1000000
norm_eps: 1.0e-6
qk_norm: true
tied: true
