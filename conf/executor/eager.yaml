# Eager PyTorch.
name: eager
