"""The user's code in the stored runs."""

import torch
from torch import nn


def model(device, batch_size, seq_len):
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    return module, (torch.randn(batch_size, seq_len, 8, device=device),)


def operator(shape, dtype, device):
    x = torch.randn(shape, dtype=dtype, device=device)
    variants = {
        "torch": torch.sigmoid,
        "by_hand": lambda x: 1 / (1 + torch.exp(-x)),
        "wrong": torch.tanh,
    }
    return variants, (x,), {"bytes": 2 * x.nbytes, "flops": 4 * x.numel()}


def executor(module):
    return module
