"""An optimizer that updates stand-ins for the weights: fp32 masters, a rank's share, or both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_internals
from .dtensors import own_part

# In elements. Every weight stays as aligned as the allocator had it.
ALIGNMENT = 256


class _Piece(NamedTuple):
    """`values` are all of `weight`, or those `at` some place in its memory."""

    weight: Tensor
    values: Tensor
    at: slice | None = None

    def gradient(self) -> Tensor | None:
        whole = self.weight.grad
        return whole if whole is None or self.at is None else _as_stored(whole)[self.at]


class StandInOptimizer(Optimizer):
    """`make` gets the stand-ins, each with its weight. With `sharded`, this is ZeRO-1."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        make: Callable[[dict[Tensor, Tensor]], Optimizer],
        sharded: bool,
        master: bool,
    ) -> None:
        super().__init__(weights, {})
        self._buffers, self._pieces = list[Tensor](), list[_Piece]()
        for dtype in dict.fromkeys(weight.dtype for weight in weights) if sharded else ():
            self._flatten([weight for weight in weights if weight.dtype == dtype])
        if not sharded:
            self._pieces = [_Piece(weight, weight.detach()) for weight in weights]
        self._updated = [own.values.float() if master else own.values for own in self._pieces]
        pairs = list(zip(self._updated, self._pieces, strict=True))
        copies = [(own, piece.values) for own, piece in pairs if own is not piece.values]
        self._masters, self._rounded = ([own_part(pair[n]) for pair in copies] for n in (0, 1))
        state: Any = self.state
        state["master weights"] = dict(enumerate(self._masters))
        # A rank's share of a tiny model may be nothing but padding.
        self._inner = make({own: piece.weight for own, piece in pairs}) if pairs else None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for own, piece in zip(self._updated, self._pieces, strict=True):
            gradient = piece.gradient()
            own.grad = None if gradient is None else gradient.to(own.dtype)
        if self._inner is not None:
            self._inner.step()
            self._inner.zero_grad()
            self.state.update(self._inner.state)
        if self._masters:
            torch_internals.copy_each(self._rounded, self._masters)
        for flat in self._buffers:
            torch_internals.all_gather_into(
                flat, flat.chunk(dist.get_world_size())[dist.get_rank()]
            )

    def _flatten(self, weights: Sequence[Tensor]) -> None:
        """Moves them into one buffer, of which every rank updates an equal part."""
        sizes = [_rounded_up(weight.numel(), ALIGNMENT) for weight in weights]
        share = _rounded_up(-(-sum(sizes) // dist.get_world_size()), ALIGNMENT)
        flat, start = weights[0].new_zeros(share * dist.get_world_size()), 0
        first = share * dist.get_rank()
        for weight, size in zip(weights, sizes, strict=True):
            strides = torch.empty_like(weight, device="meta").stride()
            weight.data = flat.as_strided(weight.shape, strides, start).copy_(weight.data)
            begin, end = max(start, first), min(start + weight.numel(), first + share)
            if begin < end:
                self._pieces.append(
                    _Piece(weight, flat[begin:end], slice(begin - start, end - start))
                )
            start += size
        self._buffers.append(flat)


def _as_stored(gradient: Tensor) -> Tensor:
    """Autograd and DDP lay a gradient out as its weight is."""
    return gradient.as_strided((gradient.numel(),), (1,))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
