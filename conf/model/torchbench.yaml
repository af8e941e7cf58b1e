# A model of an installed TorchBench: model.id=NAME.
family: torchbench
