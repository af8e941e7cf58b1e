"""Rotary position embedding of queries and keys, in the half-split form."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import dense_last, launch, read, require_floats, require_shape, write


@triton.jit
def read_angles(
    cos: tl.tensor, sin: tl.tensor, angle_batch: tl.tensor, angle_token: tl.tensor,
    second_half: tl.tensor, batch: tl.tensor, token: tl.tensor, column: tl.tensor, mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The cosines of each half of a head, then the sines. See `angle_arguments`."""
    angle = batch * angle_batch + token * angle_token + column
    cos_1, cos_2 = read(cos + angle, mask), read(cos + second_half + angle, mask)
    return cos_1, cos_2, read(sin + angle, mask), read(sin + second_half + angle, mask)


@triton.jit
def _rope(
    program: tl.tensor, x: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor, x_token: tl.tensor,
    out: tl.tensor, out_token: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    angle_batch: tl.tensor, angle_token: tl.tensor, second_half: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, BACK: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of a tile is one head of one token."""
    row, column = program * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    number, head = row // HEADS, (row % HEADS).to(tl.int64)
    batch, token = (number // length).to(tl.int64), (number % length).to(tl.int64)
    mask = (number < tokens) & (column < HALF)
    source = x + batch * x_batch + head * x_head + token * x_token
    result = out + number.to(tl.int64) * out_token + head * SIZE
    first, second = read(source + column, mask), read(source + HALF + column, mask)
    cos_1, cos_2, sin_1, sin_2 = read_angles(
        cos, sin, angle_batch, angle_token, second_half, batch, token, column, mask
    )
    if BACK:
        sin_1, sin_2 = -sin_2, -sin_1
    write(result + column, first * cos_1 - second * sin_1, mask)
    write(result + HALF + column, second * cos_2 + first * sin_2, mask)
    if SIZE > 2 * HALF:
        other = 2 * HALF + tl.arange(0, REST)[None, :]
        kept = (number < tokens) & (other < SIZE)
        tl.store(result + other, tl.load(source + other, kept), kept)


@triton.jit
def rope_kernel(
    q: tl.tensor, q_batch: tl.tensor, q_head: tl.tensor, q_token: tl.tensor,
    k: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor, k_token: tl.tensor,
    q_out: tl.tensor, q_out_token: tl.tensor, k_out: tl.tensor, k_out_token: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, angle_batch: tl.tensor, angle_token: tl.tensor,
    second_half: tl.tensor, tokens: tl.tensor, length: tl.tensor, of_q: tl.tensor,
    BACK: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """The first `of_q` programs take the queries. The results have their tokens first."""
    program = tl.program_id(0)
    if program < of_q:
        _rope(
            program, q, q_batch, q_head, q_token, q_out, q_out_token,
            cos, sin, angle_batch, angle_token, second_half, tokens, length,
            BACK, Q_HEADS, HALF, SIZE, ROWS, COLUMNS, REST,
        )  # fmt: skip
    else:
        _rope(
            program - of_q, k, k_batch, k_head, k_token, k_out, k_out_token,
            cos, sin, angle_batch, angle_token, second_half, tokens, length,
            BACK, K_HEADS, HALF, SIZE, ROWS, COLUMNS, REST,
        )  # fmt: skip


def angle_arguments(cos: Tensor, sin: Tensor, batch: int, length: int) -> tuple[Any, ...]:
    """A kernel's arguments from `cos` to `length`. The two tables share their strides."""
    if cos.stride() != sin.stride() or cos.stride(-1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    strides = cos.expand(batch, length, 2, cos.shape[-1]).stride()[:3]
    return cos, sin, *strides, batch * length, length


def rope_into(
    q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, back: bool
) -> None:
    """The results are matrices with a row for each token. `back` rotates gradients."""
    (batch, _, length, size), half = q.shape, cos.shape[-1]
    q, k, tile = dense_last(q), dense_last(k), tiles.rope(half)
    of_q, of_k = (tiles.ceil_div(batch * length * x.shape[1], tile.rows) for x in (q, k))
    if max(of_q, of_k) * tile.rows >= 2**31:
        raise ValueError("rope takes fewer than 2^31 heads, counted over all tokens.")
    launch(
        rope_kernel, of_q + of_k,
        q, *q.stride()[:3], k, *k.stride()[:3], q_out, q_out.stride(0), k_out, k_out.stride(0),
        *angle_arguments(cos, sin, batch, length), of_q,
        BACK=back, Q_HEADS=q.shape[1], K_HEADS=k.shape[1], HALF=half, SIZE=size, ROWS=tile.rows,
        COLUMNS=tile.columns, REST=tiles.power_of_two(size - 2 * half), num_warps=tile.warps,
    )  # fmt: skip


def token_rows(x: Tensor) -> Tensor:
    """From [batch, heads, tokens, size] to a row for each token."""
    return x.transpose(1, 2).flatten(2).flatten(0, 1)


def _outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    q_out, k_out = (
        torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device) for x in (q, k)
    )
    return q_out, k_out


@operator("rope", _outputs)
def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    """The angles are [..., tokens, 2, half]: those of each half of what is rotated."""
    q_out, k_out = _outputs(q, k)
    rope_into(token_rows(q_out), token_rows(k_out), q, k, cos, sin, back)
    return q_out, k_out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.back = inputs[4]


def _backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple[Tensor | None, ...]:
    return *apply_rope(d_q, d_k, *ctx.saved_tensors, not ctx.back), None, None, None


apply_rope.register_autograd(_backward, _remember)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k of [batch, heads, tokens, size].

    `cos` and `sin` are [tokens, width] or [batch, tokens, width], as Transformers has them. If
    that width is below the size, the rest of each head stays as it is.
    """
    require_floats(q=q, k=k, cos=cos, sin=sin)
    if q.ndim != 4 or k.ndim != 4:
        raise ValueError("q and k must be [batch, heads, tokens, size].")
    (batch, _, length, size), width = q.shape, cos.shape[-1]
    require_shape((batch, k.shape[1], length, size), k=k)
    leading = () if cos.ndim < 3 else (1 if cos.shape[0] == 1 else batch,)
    require_shape((*leading, length, width), cos=cos, sin=sin)
    if width % 2 or not 0 < width <= size:
        raise ValueError(f"cos and sin need an even width from 2 to {size}, not {width}.")
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise ValueError("rope has no gradient for cos and sin. Detach them.")
    halves = (2, width // 2)
    return apply_rope(q, k, cos.unflatten(-1, halves), sin.unflatten(-1, halves), False)
