# A config of LitGPT: model.id=NAME.
family: litgpt
