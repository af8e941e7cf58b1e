"""Counts the samples and tokens of a batch from the model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..results.warnings import Notice, warning
from .loop import on_host

# Sizes that differ by less than this share count as the same.
SAME_SIZE = 0.01
_MASKS = ("attention_mask",)
_IDS = ("input_ids",)
_DEPTH = 3
# For each module: whether it looks up tokens, and whether other ranks work on the same batch.
_TRAITS: WeakKeyDictionary[nn.Module, tuple[bool, bool]] = WeakKeyDictionary()


class BatchCount(NamedTuple):
    """None is unknown. `tokens` may be on its way from the device. `positions` include padding."""

    samples: int | None
    tokens: Tensor | int | None
    positions: int | None
    # What FLOPs grow with: the positions, or else the elements of the first input.
    size: int | None = None


def count_inputs(module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> BatchCount:
    """The batch is the first dimension. It never waits for the device."""
    if module not in _TRAITS:
        embeds = any(isinstance(own, nn.Embedding) for own in module.modules())
        _TRAITS[module] = embeds, torch_internals.is_model_parallel(module)
    embeds, split = _TRAITS[module]
    tensors = list(_named_tensors((args, kwargs), "", _DEPTH))
    if split or not tensors:
        return BatchCount(None, None, None, tensors[0][1].numel() if tensors else None)
    flat = [(name, own) for name, own in tensors if own.ndim == 2]
    mask = next((own for name, own in flat if name in _MASKS), None)
    ids = next((own for name, own in flat if name in _IDS), mask)
    # Labels and classes are integers too, so without a name only the first input can be tokens.
    first = tensors[0][1]
    if ids is None and embeds and first.ndim == 2 and first.dtype in (torch.int32, torch.int64):
        ids = first
    if ids is None:
        return BatchCount(len(first), None, None, first.numel())
    # In a decode step, the mask also covers the cached tokens.
    tokens = ids.numel() if mask is None else mask[:, -ids.shape[1] :].count_nonzero()
    tokens = on_host(tokens) if isinstance(tokens, Tensor) else tokens
    return BatchCount(len(ids), tokens, ids.numel(), ids.numel())


def totals(batches: Sequence[BatchCount]) -> list[int | None]:
    """The sum of each field. The device must have come past the counting."""
    columns = list(zip(*batches, strict=True)) or [(None,)] * len(BatchCount._fields)
    return [None if any(n is None for n in own) else sum(map(int, own)) for own in columns]


def mean_counts(steps: Sequence[Sequence[BatchCount]]) -> list[float | None]:
    sums = totals([batch for step in steps for batch in step])
    return [None if own is None else own / len(steps) for own in sums]


def scaled_flops(
    flops: float | None, counted_size: float | None, size: float | None
) -> tuple[float | None, list[Notice]]:
    """Those of the mean step, from those of a step of another size."""
    if not (flops and size and counted_size) or size == counted_size:
        return flops, []
    text = "Batches vary in size, so FLOPs and MFU are estimates, scaled from one counted step."
    far = abs(size / counted_size - 1) > SAME_SIZE
    return round(flops * size / counted_size), [warning("flops_vary", text)] if far else []


def first_tensor(args: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    if args and isinstance(args[0], Tensor):
        return args[0]
    return next((own for _, own in _named_tensors((args, kwargs), "", _DEPTH)), None)


def _named_tensors(value: Any, name: Any, depth: int) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, Tensor):
        if value.ndim and not value.is_nested:
            yield name, value
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_tensors(item, key, depth - 1)
    elif depth and isinstance(value, list | tuple):
        for item in value:
            yield from _named_tensors(item, name, depth - 1)
