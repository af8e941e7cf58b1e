"""Inputs of which an FP8 layer keeps no copy, since its backward can make them again.

Whatever made such an input keeps the tensors that it came from, for its own backward.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import norms
from .internals import saves_plainly, version_of


class Origin(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]
    version: int


def remakeable(x: Tensor, make: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Notes on `x` that `make(*inputs)` gives its values. A tensor made from `x` has no note."""
    if saves_plainly():
        own = tuple(None if each is None else each.detach() for each in inputs)
        vars(x)["made_from"] = Origin(make, own, version_of(x))
    return x


def origin_of(x: Tensor) -> Origin | None:
    """None too if `x` has since been changed in place."""
    origin: Origin | None = vars(x).get("made_from") if saves_plainly() else None
    return origin if origin and origin.version == version_of(x) else None


def norm(
    x: Tensor, residual: Tensor | None, shift: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, eps: float | None, centred: bool, dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`norms.norm`, for a layer whose backward runs while FSDP has the norm's weights gathered."""

    def again(total: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return norms.norm(total, None, None, weight, bias, eps, centred, dtype)[0]

    out, total = norms.norm(x, residual, shift, weight, bias, eps, centred, dtype)
    return remakeable(out, again, total, weight, bias), total
