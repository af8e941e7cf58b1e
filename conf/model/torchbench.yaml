# A model from an installed TorchBench: model.id=NAME.
family: torchbench
