# A frozen linear layer with a LoRA adapter.
family: layer
kind: lora_linear
extras: [peft, nemo]
