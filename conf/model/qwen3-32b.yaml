# Qwen3 32B.
family: decoder
layers: 64
width: 5120
heads: 64
kv_heads: 8
head_dim: 128
mlp_width: 25600
vocab_size: 151936
max_seq_len: 40960
rope_theta: 1000000
norm_eps: 1.0e-6
qk_norm: true
