"""User models that try torch.compile's patience."""

import time

import torch
from torch import nn


def slow():
    import torch._inductor.compile_fx as inductor

    real, delay_s = inductor.compile_fx, (10, 0, 60)[torch.initial_seed()]

    def delayed(*args, **kwargs):
        inductor.compile_fx = real
        time.sleep(delay_s)
        return real(*args, **kwargs)

    inductor.compile_fx = delayed
    return nn.Linear(4, 4), (torch.ones(2, 4),)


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
