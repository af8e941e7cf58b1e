# A Hugging Face causal LM, optionally with LoRA: model.id=NAME.
family: hf
