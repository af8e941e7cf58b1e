# Thunder as the back end of torch.compile.
name: thunderfx
