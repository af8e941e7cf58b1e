"""Weights that are not cast in every step, because the optimizer keeps a copy in bfloat16.

The matmuls and the gradients are those of autocast, which also rounds a gradient to bfloat16.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import adamw, linear


class Weights:
    """Those of the linear layers on one input."""

    def __init__(self, layers: Sequence[Any], takes_gradient: bool = True) -> None:
        self.layers, self._takes_gradient = layers, takes_gradient
        self.copy: Tensor | None = None

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.copy is None:
            return linear.linear(x, [layer.weight for layer in self.layers], bias)
        return F.linear(x, self.copy, bias)

    def make_copy(self) -> dict[Tensor, Tensor]:
        """Each weight's part of it, which whoever changes the weight must keep up to date."""
        weights = [layer.weight for layer in self.layers]
        if not all(weight.requires_grad and adamw.is_large(weight) for weight in weights):
            return {}
        self.copy = torch.cat([weight.detach().bfloat16() for weight in weights])
        parts = self.copy.detach().split(list(map(len, weights)))
        if self._takes_gradient:
            for weight in weights:
                weight.grad_dtype = None
            hook = partial(_hand_on, weights)
            self.copy.requires_grad_().register_post_accumulate_grad_hook(hook)
        return dict(zip(weights, parts, strict=True))


def _hand_on(weights: Sequence[Tensor], copy: Tensor) -> None:
    """A weight's gradient stays in bfloat16, unless another one is added to it."""
    assert copy.grad is not None
    parts, copy.grad = copy.grad.split(list(map(len, weights))), None
    for weight, part in zip(weights, parts, strict=True):
        weight.grad = part if weight.grad is None else weight.grad.float().add_(part)
