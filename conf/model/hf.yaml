# A model of Hugging Face Transformers, optionally with LoRA: model.id=NAME.
family: hf
