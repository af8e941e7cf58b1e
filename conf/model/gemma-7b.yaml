# Gemma 7B, with GeGLU.
family: decoder
layers: 28
width: 3072
heads: 16
mlp_width: 24576
vocab_size: 256000
max_seq_len: 8192
head_dim: 256
mlp: geglu
tied: true
scale_embedding: true
norm_eps: 1.0e-6
