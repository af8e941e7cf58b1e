# Qwen3 235B-A22B: 128 experts with top-8 routing.
family: decoder
layers: 94
width: 4096
heads: 64
kv_heads: 4
head_dim: 128
mlp_width: 1536
vocab_size: 151936
max_seq_len: 40960
rope_theta: 1000000
norm_eps: 1.0e-6
qk_norm: true
mlp: moe
experts: 128
top_k: 8
