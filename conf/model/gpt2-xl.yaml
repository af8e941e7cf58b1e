# GPT-2 with 1.56B parameters.
family: gpt2
layers: 48
width: 1600
heads: 25
