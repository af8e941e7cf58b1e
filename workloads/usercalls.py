"""Calls a user's `make`, and puts the inputs that it returns in their place."""

import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from .base import Batch, WorkloadError


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def call_with_named(make: Callable[..., Any], offered: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """The result of `make` given those of `offered` that it names, and their names."""
    named = inspect.signature(make).parameters.keys() & offered.keys()
    return make(**{key: offered[key] for key in named if offered[key] is not None}), named


def as_batch(inputs: Any, source: str) -> Batch:
    if isinstance(inputs, Mapping):
        return Batch(kwargs=dict(inputs))
    if isinstance(inputs, tuple | list):
        return Batch(args=tuple(inputs))
    if isinstance(inputs, torch.Tensor):
        return Batch(args=(inputs,))
    raise WorkloadError(
        f"The inputs from {source}() must be a tuple or a dict, not {type(inputs).__name__}"
    )


def placed(batch: Batch, device: torch.device, dtype: torch.dtype | None) -> Batch:
    """`batch` with its tensors as leaves on `device`, the floating ones in `dtype` if given."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        # As a training loop copies a pinned batch: without waiting for the device.
        moved = tensor.detach().to(device, non_blocking=device.type != "cpu")
        moved = moved.to(dtype) if dtype is not None and moved.is_floating_point() else moved
        return moved.requires_grad_(
            tensor.requires_grad and (moved.is_floating_point() or moved.is_complex())
        )

    return Batch(*map_tensors(place, (batch.args, dict(batch.kwargs))))


def tensors_in(batch: Batch) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, (batch.args, dict(batch.kwargs)))
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its plain tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    return value
