# Plain PyTorch.
name: eager
