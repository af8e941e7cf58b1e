"""A model with two graph breaks, and executors that spoil one of its graphs each."""

import torch
from torch import nn

from tests import clock


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.wide, self.head = nn.Embedding(11, 8), nn.Linear(8, 24), nn.Linear(24, 11)

    def forward(self, tokens):
        x = self.tokens(tokens).tanh()
        print(end="")  # the first break
        x = self.wide(x).relu()
        if x.sum() > 0:  # the second break
            x = x * 2
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def make():
    return Broken(), (torch.randint(11, (4, 5)),)


def _takes(args, shape):
    return any(arg.shape == shape for arg in args)


def wrong(graph):
    def call(*args):
        spoils = _takes(args, (24, 8))
        return [x * 1.01 if spoils and x.is_floating_point() else x for x in graph(*args)]

    return call


def slow(graph):
    def call(*args):
        clock.jump(50 * _takes(args, (11, 24)))
        return graph(*args)

    return call
