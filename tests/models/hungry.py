"""A model with a known appetite and a known fastest batch."""

import torch
from torch import nn

from tests import clock

MIB_A_ROW = 128


class Hungry(nn.Linear):
    def forward(self, x):
        torch.ones(len(x) * MIB_A_ROW * 2**20, dtype=torch.uint8, device=x.device)
        return super().forward(x)


def hungry(batch_size):
    return Hungry(4, 4), (torch.ones(batch_size, 4),)


class Moody(nn.Linear):
    def forward(self, x):
        assert len(x) != 2, "two rows are unlucky"
        clock.jump(100 if len(x) <= 4 else 500)
        return super().forward(x)


def moody(batch_size):
    return Moody(4, 4), (torch.ones(batch_size, 4),)
