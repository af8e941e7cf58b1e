# Llama 2 7B.
family: decoder
layers: 32
width: 4096
heads: 32
mlp_width: 11008
vocab_size: 32000
max_seq_len: 4096
