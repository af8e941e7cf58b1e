"""Qwen3's heads from one projection: an RMSNorm of each query and key, and RoPE, in one pass.

A program takes some tokens of one key, its value and its queries, so it reads their angles once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import launch, read, strided, write
from .rotary import angle_arguments, read_angles, token_rows


@triton.jit
def _place(
    tokens: tl.tensor, KEYS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's key, its tokens, the columns of half a head, and which of them exist."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    row = program // KEYS * ROWS + tl.arange(0, ROWS)[:, None]
    return program % KEYS, row, column, (row < tokens) & (column < HALF)


@triton.jit
def _halves(pointers: tl.tensor, apart: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return read(pointers, mask), read(pointers + apart, mask)


@triton.jit
def _scale(first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) * (0.5 / HALF) + eps)


@triton.jit
def normed_rope_kernel(
    joined: tl.tensor, joined_stride: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, angle_batch: tl.tensor, angle_token: tl.tensor,
    second_half: tl.tensor, tokens: tl.tensor, length: tl.tensor, eps: tl.tensor,
    q: tl.tensor, k: tl.tensor,
    GROUP: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    key, row, column, mask = _place(tokens, KEYS, HALF, ROWS, COLUMNS)
    cos_1, cos_2, sin_1, sin_2 = read_angles(
        cos, sin, angle_batch, angle_token, second_half, row // length, row % length, column, mask
    )
    for own in tl.static_range(GROUP + 1):
        if own < GROUP:
            head = key * GROUP + own
            gain_1, gain_2 = _halves(q_weight + column, HALF, column < HALF)
            out = q + (row * KEYS * GROUP + head) * 2 * HALF + column
        else:
            head = KEYS * GROUP + key
            gain_1, gain_2 = _halves(k_weight + column, HALF, column < HALF)
            out = k + (row * KEYS + key) * 2 * HALF + column
        first, second = _halves(joined + row * joined_stride + head * 2 * HALF + column, HALF, mask)
        scale = _scale(first, second, eps, HALF)
        first, second = first * scale * gain_1, second * scale * gain_2
        write(out, first * cos_1 - second * sin_1, mask)
        write(out + HALF, second * cos_2 + first * sin_2, mask)


@triton.jit
def normed_rope_backward_kernel(
    joined: tl.tensor, joined_stride: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, angle_batch: tl.tensor, angle_token: tl.tensor,
    second_half: tl.tensor, tokens: tl.tensor, length: tl.tensor, eps: tl.tensor,
    d_q: tl.tensor, d_q_stride: tl.tensor, d_k: tl.tensor, d_k_stride: tl.tensor,
    d_v: tl.tensor, d_v_stride: tl.tensor, d_joined: tl.tensor, parts: tl.tensor,
    GROUP: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`parts` gets each program's share of the two weights' gradients."""
    key, row, column, mask = _place(tokens, KEYS, HALF, ROWS, COLUMNS)
    cos_1, cos_2, sin_1, sin_2 = read_angles(
        cos, sin, angle_batch, angle_token, second_half, row // length, row % length, column, mask
    )
    out = d_joined + row * (GROUP + 2) * KEYS * 2 * HALF + column
    for own in tl.static_range(GROUP + 1):
        if own == 0 or own == GROUP:
            sum_1 = tl.zeros([ROWS, COLUMNS], tl.float32)
            sum_2 = tl.zeros([ROWS, COLUMNS], tl.float32)
        if own < GROUP:
            head = key * GROUP + own
            gain_1, gain_2 = _halves(q_weight + column, HALF, column < HALF)
            d_1, d_2 = _halves(d_q + row * d_q_stride + head * 2 * HALF + column, HALF, mask)
        else:
            head = KEYS * GROUP + key
            gain_1, gain_2 = _halves(k_weight + column, HALF, column < HALF)
            d_1, d_2 = _halves(d_k + row * d_k_stride + key * 2 * HALF + column, HALF, mask)
        first, second = _halves(joined + row * joined_stride + head * 2 * HALF + column, HALF, mask)
        scale = _scale(first, second, eps, HALF)
        # A row beyond the tokens has an infinite scale if `eps` is 0.
        first, second = tl.where(mask, first * scale, 0.0), tl.where(mask, second * scale, 0.0)
        d_1, d_2 = d_1 * cos_1 + d_2 * sin_2, d_2 * cos_2 - d_1 * sin_1
        sum_1, sum_2 = sum_1 + d_1 * first, sum_2 + d_2 * second
        d_1, d_2 = d_1 * gain_1, d_2 * gain_2
        along = tl.sum(d_1 * first + d_2 * second, 1, keep_dims=True) * (0.5 / HALF)
        write(out + head * 2 * HALF, (d_1 - first * along) * scale, mask)
        write(out + head * 2 * HALF + HALF, (d_2 - second * along) * scale, mask)
        if own >= GROUP - 1:
            part = parts + (tl.program_id(0).to(tl.int64) * 2 + own // GROUP) * 2 * HALF + column
            tl.store(part, tl.sum(sum_1, 0, keep_dims=True), column < HALF)
            tl.store(part + HALF, tl.sum(sum_2, 0, keep_dims=True), column < HALF)
    d_1, d_2 = _halves(d_v + row * d_v_stride + key * 2 * HALF + column, HALF, mask)
    out += (KEYS * (GROUP + 1) + key) * 2 * HALF
    write(out, d_1, mask)
    write(out + HALF, d_2, mask)


def _keys(joined: Tensor, weight: Tensor, heads: int) -> int:
    return (joined.shape[-1] // weight.shape[0] - heads) // 2


def _programs(joined: Tensor, weight: Tensor, heads: int) -> int:
    rows = tiles.normed_rope(weight.shape[0] // 2).rows
    return tiles.ceil_div(joined.shape[0] * joined.shape[1], rows) * _keys(joined, weight, heads)


def _launch(kernel: Any, inputs: list[Tensor], heads: int, eps: float, *more: Any) -> None:
    joined, q_weight, k_weight, cos, sin = inputs
    (batch, length, _), half, keys = joined.shape, cos.shape[-1], _keys(joined, q_weight, heads)
    tile = tiles.normed_rope(half)
    launch(
        kernel, _programs(joined, q_weight, heads),
        *strided(joined), q_weight.contiguous(), k_weight.contiguous(),
        *angle_arguments(cos, sin, batch, length), eps,
        *more, GROUP=heads // keys, KEYS=keys, HALF=half,
        ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def _outputs(inputs: list[Tensor], heads: int, eps: float) -> tuple[Tensor, Tensor]:
    joined, weight = inputs[:2]
    counts = heads, _keys(joined, weight, heads)
    q, k = (joined.new_empty((*joined.shape[:2], count, weight.shape[0])) for count in counts)
    return q, k


@operator("normed_rope", _outputs)
def _normed_rope(inputs: list[Tensor], heads: int, eps: float) -> tuple[Tensor, Tensor]:
    q, k = _outputs(inputs, heads, eps)
    _launch(normed_rope_kernel, inputs, heads, eps, q, k)
    return q, k


def _gradients(inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    joined, weight = inputs[:2]
    sums = joined.new_empty((2, weight.shape[0]), dtype=torch.float32)
    return joined.new_empty(joined.shape), sums


@operator("normed_rope_backward", _gradients)
def _normed_rope_backward(
    inputs: list[Tensor], d_heads: list[Tensor], heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    d_joined, sums = _gradients(inputs)
    parts = sums.new_empty((_programs(inputs[0], inputs[1], heads), *sums.shape))
    rows = [arg for own in d_heads for arg in strided(token_rows(own))]
    _launch(normed_rope_backward_kernel, inputs, heads, eps, *rows, d_joined, parts)
    return d_joined, torch.sum(parts, 0, out=sums)


class _NormedHeads(torch.autograd.Function):
    """No custom operator, since those cannot return views."""

    @staticmethod
    def forward(ctx: Any, heads: int, eps: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        ctx.heads, ctx.eps = heads, eps
        q, k = _normed_rope(list(inputs), heads, eps)
        v = inputs[0].unflatten(2, (-1, k.shape[3]))[:, :, heads + k.shape[2] :]
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, *d_heads: Tensor) -> tuple[Tensor | None, ...]:
        d_joined, sums = _normed_rope_backward(
            list(ctx.saved_tensors), list(d_heads), ctx.heads, ctx.eps
        )
        return None, None, d_joined, *sums.unbind(), None, None


def split_norm_and_rope(
    joined: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
    heads: int, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Queries, keys and values. The angles are [..., tokens, 2, half] and cover whole heads."""
    return _NormedHeads.apply(heads, eps, joined, q_weight, k_weight, cos, sin)
