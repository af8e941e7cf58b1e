# torch.compile, on the whole model or on each block.
name: compile
