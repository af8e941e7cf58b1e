# GPT-2 with 774M parameters.
family: gpt2
layers: 36
width: 1280
heads: 20
