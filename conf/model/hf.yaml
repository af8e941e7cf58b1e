# A causal LM of Transformers: model.id=NAME, with or without LoRA.
family: hf
