"""Models whose ranks disagree on their collectives. The case's seed chooses how."""

import torch
import torch.distributed as dist
from torch import nn

WAYS = ("idle expert", "dropped layer", "late", "own collective", "frozen bias", "none")


class Experts(nn.Module):
    """One FSDP unit, of which a rank calls only some parts."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, second=False, without_bias=False):
        if without_bias:
            return x @ self.a.weight
        return self.b(x) if second else self.a(x)


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.calls = way, 0
        self.layers = nn.ModuleList(Experts() for _ in range(3))

    def forward(self, x):
        self.calls += 1
        # The first call, which counts FLOPs, is the same everywhere.
        way = self.way if dist.get_rank() == 1 and self.calls > 1 else None
        x = self.layers[0](x, second=way == "idle expert" or (way == "late" and self.calls == 5))
        if way != "dropped layer":
            x = self.layers[1](x)
        if way == "own collective":
            dist.broadcast(torch.ones(5, device=x.device), src=0)
        return self.layers[2](x, without_bias=way == "frozen bias").square().mean()


def make():
    return Net(WAYS[torch.initial_seed()]), (torch.randn(4, 8),)
