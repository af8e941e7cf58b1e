"""User models that try torch.compile's patience."""

import time

import torch
from torch import nn

from tests import clock


@torch.compiler.assume_constant_result
def dawdle(seconds):
    """The compiler calls this as it traces."""
    time.sleep(seconds)
    clock.jump(1000)
    return 1


class Slow(nn.Linear):
    def forward(self, x):
        if torch.compiler.is_compiling():
            dawdle(self.delay_s)
        return super().forward(x)


def slow():
    model = Slow(4, 4)
    model.delay_s = (0, 10, 60)[torch.initial_seed()]
    return model, (torch.ones(2, 4),)


class Restless(nn.Linear):
    label = ""

    def forward(self, x):
        self.label += "x"
        return super().forward(x) * len(self.label)


def restless():
    return Restless(4, 4), (torch.ones(2, 4),)


class Opaque(nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


def opaque():
    return Opaque(4, 4), (torch.ones(2, 4),)


def diverged():
    return nn.Linear(4, 4), {"input": torch.full((2, 4), float("nan"))}
