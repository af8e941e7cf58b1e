# DIR/model/deep.yaml, used as +model=deep
defaults: [gpt2]
layers: 36
