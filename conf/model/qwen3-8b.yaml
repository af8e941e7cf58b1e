# Qwen3 8B.
family: decoder
layers: 36
width: 4096
heads: 32
kv_heads: 8
head_dim: 128
mlp_width: 12288
vocab_size: 151936
max_seq_len: 40960
rope_theta: 1000000
norm_eps: 1.0e-6
qk_norm: true
