# Llama 2 13B.
family: decoder
layers: 40
width: 5120
heads: 40
mlp_width: 13824
vocab_size: 32000
max_seq_len: 4096
