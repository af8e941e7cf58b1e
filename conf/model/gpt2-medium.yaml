# GPT-2 with 355M parameters.
family: gpt2
layers: 24
width: 1024
heads: 16
