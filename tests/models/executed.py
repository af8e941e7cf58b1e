"""A model, and an executor that goes wrong in the way that the seed chooses."""

import os

import torch
from torch import nn

FAULTS = (
    "none",
    "gradient",
    "loss",
    "stale",
    "random",
    "hungry",
    "frozen",
    "patched",
    "wrapped",
    "unseeded",
)
BUILT = []


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.executed = fault, False
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.drop = nn.Dropout(0.5 * (fault == "random"))
        self.first = None

    def forward(self, x):
        fault = self.fault if self.executed else None
        x = nn.functional.tanh(self.blocks[0](x))
        if fault == "gradient" and os.environ["RANK"] == "1":
            x.register_hook(lambda gradient: gradient * 1.04)
        loss = self.blocks[1](self.drop(x.detach() if fault == "frozen" else x)).square().mean()
        if fault == "stale":
            # As if it went on computing with the weights of the first step.
            self.first = loss.detach() if self.first is None else self.first
            return loss - loss.detach() + self.first
        return loss + 0.01 * (fault == "loss")


def make(batch_size):
    fault = FAULTS[torch.initial_seed()]
    BUILT.append(fault)
    if BUILT.count("hungry") == 2:
        torch.empty(2**48)
    return Net(fault), (torch.randn(batch_size, 32) + len(BUILT) * (fault == "unseeded"),)


def execute(module):
    module.executed = True
    if module.fault == "patched":
        nn.functional.tanh = torch.sin
    return nn.Sequential(module) if module.fault == "wrapped" else None
