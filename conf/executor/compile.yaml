# torch.compile, on the whole model or block by block.
name: compile
