# A LitGPT model, by config name: model.id=NAME.
family: litgpt
