# A two-layer GPT-2 for smoke tests.
family: gpt2
layers: 2
width: 64
heads: 2
