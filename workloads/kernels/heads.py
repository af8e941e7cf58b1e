"""Splits one projection into queries, keys and values, and joins their gradients in one pass."""

from typing import Any

import torch
from torch import Tensor

from .activations import bands, pass_back
from .internals import operator
from .rotary import apply_rope, rope_into, token_rows
from .sums import column_sums


def _outputs(d_q: Tensor, d_k: Tensor, d_v: Tensor, cos: Any, sin: Any, summed: bool) -> Any:
    batch, _, length, size = d_q.shape
    width = (d_q.shape[1] + d_k.shape[1] + d_v.shape[1]) * size
    sums = d_q.new_empty(width if summed else 0, dtype=torch.float32)
    return d_q.new_empty((batch, length, width)), sums


@operator("join_heads", _outputs)
def _join_heads(
    d_q: Tensor, d_k: Tensor, d_v: Tensor, cos: Tensor | None, sin: Tensor | None, summed: bool
) -> tuple[Tensor, Tensor]:
    joined, sums = _outputs(d_q, d_k, d_v, cos, sin, summed)
    widths = [each.shape[1] * each.shape[3] for each in (d_q, d_k, d_v)]
    places = joined.flatten(0, 1).split(widths, dim=1)
    if cos is not None and sin is not None:
        rope_into(places[0], places[1], d_q, d_k, cos, sin, back=True)
        pass_back(token_rows(d_v), places[2], None)
        return joined, sums
    parts = sums.new_empty((bands(len(places[0]), widths[0], sums.device), sum(widths)))
    for gradient, place, own in zip((d_q, d_k, d_v), places, parts.split(widths, 1), strict=True):
        pass_back(token_rows(gradient), place, own if summed else None)
    return joined, column_sums(parts, sums)


class _Split(torch.autograd.Function):
    """No custom operator, since those cannot return views."""

    @staticmethod
    def forward(
        ctx: Any, joined: Tensor, bias: Tensor | None, cos: Tensor | None, sin: Tensor | None,
        heads: int, size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        others = (joined.shape[-1] // size - heads) // 2
        q, k, v = joined.unflatten(2, (-1, size)).transpose(1, 2).split([heads, others, others], 1)
        ctx.save_for_backward(cos, sin)
        ctx.summed = bias is not None
        if cos is None:
            return q, k, v
        # A view would keep the queries and keys in memory twice.
        return *apply_rope(q, k, cos, sin, False), v.clone()

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor | None, ...]:
        joined, sums = _join_heads(d_q, d_k, d_v, *ctx.saved_tensors, ctx.summed)
        return joined, sums if ctx.summed else None, None, None, None, None


def split_heads(joined: Tensor, bias: Tensor | None, heads: int, size: int) -> tuple[Tensor, ...]:
    """`joined` has `bias` in it already, detached. Its gradient is summed here."""
    return _Split.apply(joined, bias, None, None, heads, size)


def split_and_rope(
    joined: Tensor, cos: Tensor, sin: Tensor, heads: int, size: int
) -> tuple[Tensor, ...]:
    return _Split.apply(joined, None, cos, sin, heads, size)
