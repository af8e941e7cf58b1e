"""Causal attention, straight from one projection that holds queries, keys and values.

Backward has one kernel for the queries and one for the keys and values, so it needs no atomics.
Both write into the projection's gradient. On the way they undo RoPE and sum the bias's gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import tiles
from .internals import operator
from .launching import INTERPRETED, LOG2_E, dense, launch, loop_end, multiprocessors, read, rounded
from .sums import column_sums

# With larger heads, cuDNN keeps the tensor cores busier.
SIZE = tl.constexpr(64)
SCALE = tl.constexpr(SIZE.value**-0.5)
ROWS = tl.constexpr(tiles.ATTENTION_ROWS)


@triton.jit
def _place(
    pairs: tl.tensor, blocks: tl.tensor, together: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    """The program's batch row, head and rank by work. `together` heads share the cache."""
    first = tl.program_id(0) // (together * blocks) * together
    here, within = tl.minimum(together, pairs - first), tl.program_id(0) - first * blocks
    pair = first + within % here
    return pair // HEADS, pair % HEADS, within // here


@triton.jit
def _tile(
    source: tensor_descriptor, batch: tl.tensor, token: tl.tensor, head: tl.tensor
) -> tl.tensor:
    block = source.load([batch, token, head * SIZE])
    return block.reshape(block.shape[1], SIZE)


@triton.jit
def _put(
    out: tensor_descriptor, batch: tl.tensor, token: tl.tensor, head: tl.tensor, x: tl.tensor
) -> None:
    out.store([batch, token, head * SIZE], rounded(x, out.dtype).reshape(1, ROWS, SIZE))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if a.dtype != b.dtype:
        a = rounded(a, b.dtype)
    if INTERPRETED:
        # It would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _rotated(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, start: tl.tensor, length: tl.tensor,
    SIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    token = start + tl.arange(0, ROWS)[:, None]
    at = token * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :]
    along, across = read(cos + at, token < length), SIGN * read(sin + at, token < length)
    first, second = x.to(tl.float32).reshape(ROWS, 2, SIZE // 2).permute(0, 2, 1).split()
    both = tl.join(first * along - second * across, second * along + first * across)
    return both.permute(0, 2, 1).reshape(ROWS, SIZE)


@triton.jit
def attention_rope_kernel(
    joined: tensor_descriptor, rotated: tensor_descriptor, cos: tl.tensor, sin: tl.tensor,
    length: tl.tensor, blocks: tl.tensor, TURNED: tl.constexpr, ALL: tl.constexpr,
) -> None:  # fmt: skip
    """It copies the values, so that `joined` need not be kept."""
    block, head = tl.program_id(0) // ALL, tl.program_id(0) % ALL
    batch, start = block // blocks, block % blocks * ROWS
    x = _tile(joined, batch, start, head).to(tl.float32)
    if head < TURNED:
        x = _rotated(x, cos, sin, start, length, 1)
    _put(rotated, batch, start, head, x)


@triton.jit
def attention_forward_kernel(
    queries: tensor_descriptor, others: tensor_descriptor, out: tensor_descriptor,
    log_sums: tl.tensor, pairs: tl.tensor, blocks: tl.tensor, together: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, rank = _place(pairs, blocks, together, HEADS)
    start, key_head = (blocks - 1 - rank) * ROWS, HEADS + head // (HEADS // KV_HEADS)
    row, column = start + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    q = _tile(queries, batch, start, head)
    top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, SIZE], tl.float32)
    for key in range(0, loop_end(start + ROWS), COLUMNS):
        scores = _dot(q, _tile(others, batch, key, key_head).T)
        if key + COLUMNS > start:
            scores = tl.where(row[:, None] >= key + column[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * (SCALE * LOG2_E))
        shares, kept = tl.exp2(scores * (SCALE * LOG2_E) - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * kept + tl.sum(shares, 1)
        v = _tile(others, batch, key, key_head + KV_HEADS)
        result = _dot(shares, v, result * kept[:, None])
    _put(out, batch, start, head, result * (1 / total)[:, None])
    at = (batch * HEADS + head).to(tl.int64) * blocks * ROWS + row
    tl.store(log_sums + at, top + tl.log2(total))


@triton.jit
def _hand_back(
    gradient: tl.tensor, d_joined: tensor_descriptor, parts: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, batch: tl.tensor, start: tl.tensor, head: tl.tensor,
    length: tl.tensor, blocks: tl.tensor, ALL_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    if cos is not None:
        gradient = _rotated(gradient, cos, sin, start, length, -1)
    _put(d_joined, batch, start, head, gradient)
    if parts is not None:
        part = (batch * blocks + start // ROWS).to(tl.int64)
        tl.store(parts + (part * ALL_HEADS + head) * SIZE + tl.arange(0, SIZE), tl.sum(gradient, 0))


@triton.jit
def attention_queries_kernel(
    others: tensor_descriptor, d_out: tensor_descriptor, out: tensor_descriptor,
    queries: tensor_descriptor, d_joined: tensor_descriptor,
    log_sums: tl.tensor, means: tl.tensor, parts: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    length: tl.tensor, pairs: tl.tensor, blocks: tl.tensor, together: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves `means` for the keys' kernel: of each query, the mean gradient of its shares."""
    batch, head, rank = _place(pairs, blocks, together, HEADS)
    start, key_head = (blocks - 1 - rank) * ROWS, HEADS + head // (HEADS // KV_HEADS)
    row, column = start + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    at = (batch * HEADS + head).to(tl.int64) * blocks * ROWS + row
    q, d_result = _tile(queries, batch, start, head), _tile(d_out, batch, start, head)
    mean = tl.sum(d_result.to(tl.float32) * _tile(out, batch, start, head).to(tl.float32), 1)
    tl.store(means + at, mean)
    log_sum, d_q = tl.load(log_sums + at), tl.zeros([ROWS, SIZE], tl.float32)
    for key in range(0, loop_end(start + ROWS), COLUMNS):
        k, v = _tile(others, batch, key, key_head), _tile(others, batch, key, key_head + KV_HEADS)
        shares = tl.exp2(_dot(q, k.T) * (SCALE * LOG2_E) - log_sum[:, None])
        if key + COLUMNS > start:
            shares = tl.where(row[:, None] >= key + column[None, :], shares, 0.0)
        d_q = _dot(shares * (_dot(d_result, v.T) - mean[:, None]), k, d_q)
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    _hand_back(d_q * SCALE, d_joined, parts, cos, sin, batch, start, head, length, blocks, ALL)


@triton.jit
def attention_keys_kernel(
    queries: tensor_descriptor, d_out: tensor_descriptor,
    others: tensor_descriptor, d_joined: tensor_descriptor,
    log_sums: tl.tensor, means: tl.tensor, parts: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    length: tl.tensor, pairs: tl.tensor, blocks: tl.tensor, together: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Its rows are keys. One loop takes all query heads of their group, from the last token."""
    batch, group, rank = _place(pairs, blocks, together, KV_HEADS)
    start, key_head, end = rank * ROWS, HEADS + group, blocks * ROWS
    row, column = start + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    k, v = _tile(others, batch, start, key_head), _tile(others, batch, start, key_head + KV_HEADS)
    d_k, d_v = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    for index in range(loop_end(tl.cdiv(end - start, COLUMNS) * GROUP)):
        head, query = group * GROUP + index % GROUP, end - (index // GROUP + 1) * COLUMNS
        at = (batch * HEADS + head).to(tl.int64) * end + query + column
        q, d_result = _tile(queries, batch, query, head), _tile(d_out, batch, query, head)
        shares = tl.exp2(_dot(k, q.T) * (SCALE * LOG2_E) - tl.load(log_sums + at)[None, :])
        if query < start + ROWS:
            shares = tl.where(query + column[None, :] >= row[:, None], shares, 0.0)
        d_v = _dot(shares, d_result, d_v)
        d_k = _dot(shares * (_dot(v, d_result.T) - tl.load(means + at)[None, :]), q, d_k)
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    _hand_back(d_k * SCALE, d_joined, parts, cos, sin, batch, start, key_head, length, blocks, ALL)
    value_head = key_head + KV_HEADS
    _hand_back(d_v, d_joined, parts, None, None, batch, start, value_head, length, blocks, ALL)


def _blocks(x: Tensor, tokens: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, tokens, SIZE.value])


def _aligned(x: Tensor) -> Tensor:
    """As a descriptor needs it."""
    fits = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _padded(length: int) -> int:
    return tiles.ceil_div(length, tiles.ATTENTION_STEP) * tiles.ATTENTION_STEP


def _by_heads(
    kernel: Any, tile: tiles.Tile, joined: Tensor, heads: int, *args: Any, of_keys: bool = False
) -> None:
    """A program takes ROWS tokens of one query head, or with `of_keys` of one key head."""
    batch, length, width = joined.shape
    kv_heads = (width // SIZE.value - heads) // 2
    own, streamed = (kv_heads, heads) if of_keys else (heads, kv_heads)
    pairs, blocks = batch * own, _padded(length) // ROWS.value
    streamed_bytes = 2 * streamed * length * SIZE.value * joined.itemsize
    at_once = tile.resident * multiprocessors(joined.device)
    together = tiles.heads_together(pairs, blocks, streamed_bytes // own, at_once)
    launch(
        kernel, pairs * blocks, *args, pairs, blocks, together,
        HEADS=heads, KV_HEADS=kv_heads, COLUMNS=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip


def _like(joined: Tensor, *_: Any) -> Tensor:
    return joined.new_empty(joined.shape)


@operator("turn_heads", _like)
def _rope_heads(joined: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Apart from attention, so that selective checkpointing keeps that and repeats this."""
    (batch, length, width), rotated = joined.shape, _like(joined)
    count, blocks = width // SIZE.value, tiles.ceil_div(length, ROWS.value)
    launch(
        attention_rope_kernel, batch * blocks * count,
        _blocks(_aligned(joined), ROWS.value), _blocks(rotated, ROWS.value), dense(cos), dense(sin),
        length, blocks, TURNED=(count + heads) // 2, ALL=count,
    )  # fmt: skip
    return rotated


def _outputs(joined: Tensor, rotated: Any, bias: Any, cos: Any, sin: Any, heads: int) -> Any:
    batch, length, _ = joined.shape
    log_sums = joined.new_empty((batch, heads, _padded(length)), dtype=torch.float32)
    return joined.new_empty((batch, length, heads * SIZE.value)), log_sums


@operator("attention", _outputs)
def _attention(
    joined: Tensor, rotated: Tensor, bias: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    heads: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """It reads `rotated` alone. `joined` and `bias` are there to receive their gradients."""
    out, log_sums = _outputs(joined, rotated, bias, cos, sin, heads)
    tile, rotated = tiles.attention_forward(), _aligned(rotated)
    _by_heads(
        attention_forward_kernel, tile, rotated, heads,
        _blocks(rotated, ROWS.value), _blocks(rotated, tile.columns), _blocks(out, ROWS.value),
        log_sums,
    )  # fmt: skip
    return out, log_sums


def _gradients(
    d_out: Any, rotated: Tensor, out: Any, log_sums: Any, cos: Any, sin: Any, summed: bool
) -> tuple[Tensor, Tensor]:
    return _like(rotated), rotated.new_empty(
        rotated.shape[-1] if summed else 0, dtype=torch.float32
    )


@operator("attention_backward", _gradients)
def _attention_backward(
    d_out: Tensor, rotated: Tensor, out: Tensor, log_sums: Tensor,
    cos: Tensor | None, sin: Tensor | None, summed: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    d_joined, sums = _gradients(d_out, rotated, out, log_sums, cos, sin, summed)
    (batch, heads, padded), d_out, rotated = log_sums.shape, _aligned(d_out), _aligned(rotated)
    parts = sums.new_empty((batch * padded // ROWS.value, len(sums))) if summed else None
    shared = (
        _blocks(rotated, ROWS.value), _blocks(d_joined, ROWS.value), log_sums,
        torch.empty_like(log_sums), parts, dense(cos), dense(sin), rotated.shape[1],
    )  # fmt: skip
    tile = tiles.attention_queries()
    _by_heads(
        attention_queries_kernel, tile, rotated, heads,
        _blocks(rotated, tile.columns), _blocks(d_out, ROWS.value), _blocks(out, ROWS.value),
        *shared,
    )  # fmt: skip
    tile = tiles.attention_keys()
    _by_heads(
        attention_keys_kernel, tile, rotated, heads,
        _blocks(rotated, tile.columns), _blocks(d_out, tile.columns), *shared, of_keys=True,
    )  # fmt: skip
    return d_joined, sums if parts is None else column_sums(parts, sums)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, rotated, bias, cos, sin, _ = inputs
    ctx.save_for_backward(rotated, *output, cos, sin)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.summed = bias is not None


def _backward(ctx: Any, d_out: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 6
    d_joined, sums = _attention_backward(d_out, *ctx.saved_tensors, ctx.summed)
    return d_joined, None, sums if ctx.summed else None, None, None, None


_attention.register_autograd(_backward, _remember)


def is_faster(head_size: int, device: str) -> bool:
    """Than torch's. It has been measured on Hopper only, and the interpreter measures nothing."""
    # Some of AMD's GPUs report the same capability.
    nvidia = device == "cuda" and torch.version.hip is None
    hopper = nvidia and torch.cuda.get_device_capability()[0] == 9
    return head_size == SIZE.value and (hopper or bool(INTERPRETED))


def attend(joined: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """From [batch, tokens, all heads] in 16 bits. `bias` is in it already, detached."""
    return _attention(joined, joined.detach(), bias, None, None, heads)[0]


def rope_and_attend(joined: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """`cos` and `sin` are [tokens, SIZE / 2]."""
    rotated = _rope_heads(joined.detach(), cos, sin, heads)
    return _attention(joined, rotated, None, cos, sin, heads)[0]
