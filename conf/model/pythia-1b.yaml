# Pythia 1B, with the GPT-NeoX architecture.
family: decoder
layers: 16
width: 2048
heads: 8
mlp_width: 8192
vocab_size: 50304
max_seq_len: 2048
mlp: neox
norm: layer
bias: true
parallel_block: true
rope_share: 0.25
