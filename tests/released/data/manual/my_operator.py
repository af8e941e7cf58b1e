# mine.py
import torch


def make(shape, dtype, device):
    x = torch.randn(shape, dtype=dtype, device=device)
    variants = {"torch": torch.sigmoid, "by_hand": lambda x: 1 / (1 + torch.exp(-x))}
    return variants, (x,), {"bytes": 2 * x.nbytes}
