# GPT-2 with 124M parameters.
family: gpt2
layers: 12
width: 768
heads: 12
