"""A small transformer that spins for the share SLOWDOWN of each step. See paired_power.py."""

import os
import time
from typing import Any

import torch
from torch import nn


class Slowed(nn.Module):
    def __init__(self, share: float) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(192, 4, 768, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, num_layers=3)
        self.share, self.resumed, self.calls = share, time.perf_counter(), 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        now, self.calls = time.perf_counter(), self.calls + 1
        # Before the third call lie construction and the count of FLOPs, and no step.
        until = now + self.share * (now - self.resumed) * (self.calls > 2)
        while time.perf_counter() < until:
            pass
        self.resumed = time.perf_counter()
        return self.layers(x).square().mean()


def make() -> Any:
    return Slowed(float(os.environ["SLOWDOWN"])), (torch.randn(4, 128, 192),)
