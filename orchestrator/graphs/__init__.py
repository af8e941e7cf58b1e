"""Captures the graphs of torch.compile, and writes each as a script."""
