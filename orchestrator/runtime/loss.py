"""Reduces whatever a module returns to one loss."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def as_loss(output: Any) -> Tensor | None:
    """The output's `loss`, else its first scalar, else the sum of the means of its tensors."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = list(floating_tensors(named if isinstance(named, Tensor) else output))
    # The same choice with and without gradients, so that every phase reports the same loss.
    scalar = next((tensor for tensor in tensors if tensor.ndim == 0), None)
    if scalar is not None:
        return scalar
    means = [
        tensor.mean(dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors
    ]
    return sum(means[1:], means[0]) if means else None


def floating_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_complex():
            yield torch.view_as_real(value)
        elif value.is_floating_point() and value.numel():
            yield value
        return
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from floating_tensors(item)
