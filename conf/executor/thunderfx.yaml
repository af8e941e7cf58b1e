# Thunder as the backend of torch.compile.
name: thunderfx
