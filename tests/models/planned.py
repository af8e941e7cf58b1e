"""A model that brings its own plan for tensor parallelism."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import RowwiseParallel


def make(batch_size, data_rank, data_ranks):
    blocks = (
        nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)) for _ in "ab"
    )
    module = nn.Sequential(*blocks, nn.Linear(8, 1))
    module.tp_plan = {"*.1": "colwise", "*.3": RowwiseParallel()}
    return module, torch.randn(data_ranks, batch_size, 8)[data_rank]
