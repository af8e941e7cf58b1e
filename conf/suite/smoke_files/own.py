"""A model, an operator and an executor as a user writes them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def model(batch_size: int) -> tuple[nn.Module, tuple[Tensor]]:
    layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    return layers, (torch.randn(batch_size, 32),)


def operator(shape: tuple[int, ...]) -> tuple[Callable[[Tensor], Tensor], tuple[Tensor]]:
    return torch.nn.functional.softplus, (torch.randn(shape),)


def executor(module: nn.Module) -> nn.Module:
    return torch.compile(module, backend="eager")  # type: ignore[return-value]
