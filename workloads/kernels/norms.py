"""RMSNorm and LayerNorm, alone or on the sum of a branch and the residual stream."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import (
    dense,
    launch,
    loop_end,
    multiprocessors,
    read,
    require_floats,
    require_shape,
    rounded,
    strided,
    write,
)
from .sums import column_sums

# A program holds a whole row.
MAX_WIDTH = 65536


@triton.jit
def norm_forward_kernel(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor,
    shift: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    out: tl.tensor, total: tl.tensor, scales: tl.tensor, means: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    values = read(x + row * x_stride + column, mask)
    if residual is not None:
        values += read(residual + row * residual_stride + column, mask)
        if shift is not None:
            values += read(shift + column, column < WIDTH)
        # Backward sees the sum as it is stored, so forward must too.
        stored = rounded(values, total.dtype.element_ty)
        tl.store(total + row * WIDTH + column, stored, mask)
        values = stored.to(tl.float32)
    if means is not None:
        mean = tl.sum(values, 1, keep_dims=True) * (1.0 / WIDTH)
        tl.store(means + row, mean, row < rows)
        values = tl.where(column < WIDTH, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + eps)
    tl.store(scales + row, scale, row < rows)
    values *= scale
    if weight is not None:
        values *= read(weight + column, column < WIDTH)
    if bias is not None:
        values += read(bias + column, column < WIDTH)
    write(out + row * WIDTH + column, values, mask)


@triton.jit
def norm_backward_kernel(
    d_out: tl.tensor, d_out_stride: tl.tensor, d_total: tl.tensor, d_total_stride: tl.tensor,
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, scales: tl.tensor, means: tl.tensor,
    d_x: tl.tensor, d_copy: tl.tensor, parts: tl.tensor, rows: tl.tensor, rounds: tl.tensor,
    OF_WEIGHT: tl.constexpr, OF_BIAS: tl.constexpr, OF_SHIFT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes many rows, and keeps its share of the parameters' gradients at hand."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    if weight is not None:
        gain = read(weight + column, column < WIDTH)
    d_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    d_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    d_shift = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in tl.range(loop_end(rounds), num_stages=STAGES):
        row = (program + index * tl.num_programs(0)) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        normal = read(x + row * x_stride + column, mask)
        incoming = read(d_out + row * d_out_stride + column, mask)
        scale = read(scales + row, row < rows)
        if means is not None:
            normal -= read(means + row, row < rows)
        normal *= scale
        d_weight += incoming * normal
        d_bias += incoming
        if weight is not None:
            incoming *= gain
        along = tl.sum(incoming * normal, 1, keep_dims=True) * (1.0 / WIDTH)
        if means is not None:
            incoming -= tl.sum(incoming, 1, keep_dims=True) * (1.0 / WIDTH)
        gradient = (incoming - normal * along) * scale
        if d_total is not None:
            gradient += read(d_total + row * d_total_stride + column, mask)
        d_shift += gradient
        write(d_x + row * WIDTH + column, gradient, mask)
        if d_copy is not None:
            write(d_copy + row * WIDTH + column, gradient, mask)
    own = program * (OF_WEIGHT + OF_BIAS + OF_SHIFT) * WIDTH + column
    if OF_WEIGHT:
        tl.store(parts + own, tl.sum(d_weight, 0, keep_dims=True), column < WIDTH)
    if OF_BIAS:
        own_bias = own + OF_WEIGHT * WIDTH
        tl.store(parts + own_bias, tl.sum(d_bias, 0, keep_dims=True), column < WIDTH)
    if OF_SHIFT:
        own_shift = own + (OF_WEIGHT + OF_BIAS) * WIDTH
        tl.store(parts + own_shift, tl.sum(d_shift, 0, keep_dims=True), column < WIDTH)


def _outputs(
    x: Tensor, residual: Tensor | None, shift: Any, weight: Any, bias: Any,
    eps: float, centred: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    total = (
        x.new_empty(0)
        if residual is None
        else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    )
    statistics = x.new_empty((1 + centred, math.prod(x.shape[:-1])), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), total, statistics


@operator("norm", _outputs)
def _norm(
    x: Tensor, residual: Tensor | None, shift: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    out, total, statistics = _outputs(x, residual, shift, weight, bias, eps, centred, dtype)
    rows, tile = statistics.shape[1], tiles.norm_forward(x.shape[-1])
    launch(
        norm_forward_kernel, tiles.ceil_div(rows, tile.rows),
        *strided(x), *strided(residual), dense(shift), dense(weight), dense(bias),
        out, None if residual is None else total,
        statistics, statistics[1] if centred else None, rows, eps,
        WIDTH=x.shape[-1], ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return out, total, statistics


def _gradients(
    d_out: Any, d_total: Any, x: Tensor, weight: Any, statistics: Any,
    copy_dtype: torch.dtype | None, wanted: list[bool], sums_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_copy = x.new_empty(0) if copy_dtype is None else x.new_empty(x.shape, dtype=copy_dtype)
    return x.new_empty(x.shape), d_copy, x.new_empty((sum(wanted), x.shape[-1]), dtype=sums_dtype)


@operator("norm_backward", _gradients)
def _norm_backward(
    d_out: Tensor, d_total: Tensor | None, x: Tensor, weight: Tensor | None, statistics: Tensor,
    copy_dtype: torch.dtype | None, wanted: list[bool], sums_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradient of `x`, the same in `copy_dtype`, and those `wanted` of weight, bias, shift."""
    d_x, d_copy, sums = _gradients(None, None, x, None, None, copy_dtype, wanted, sums_dtype)
    rows, width, statistics = statistics.shape[1], x.shape[-1], statistics.contiguous()
    read_bytes = sum(each.itemsize for each in (d_out, d_total, x) if each is not None)
    tile = tiles.norm_backward(width, read_bytes)
    programs = min(tiles.ceil_div(rows, tile.rows), tile.resident * multiprocessors(x.device))
    parts = statistics.new_empty((programs, *sums.shape))
    launch(
        norm_backward_kernel, programs,
        *strided(d_out), *strided(d_total), *strided(x), dense(weight),
        statistics, statistics[1] if statistics.shape[0] > 1 else None,
        d_x, None if copy_dtype is None else d_copy, parts,
        rows, tiles.ceil_div(rows, max(1, programs) * tile.rows),
        OF_WEIGHT=int(wanted[0]), OF_BIAS=int(wanted[1]), OF_SHIFT=int(wanted[2]), WIDTH=width,
        ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return d_x, d_copy, column_sums(parts, sums)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, residual, shift, weight, bias, *_), (_, total, statistics) = inputs, output
    ctx.save_for_backward(x if residual is None else total, weight, statistics)
    ctx.mark_non_differentiable(statistics, *([total] if residual is None else []))
    ctx.set_materialize_grads(False)
    ctx.dtypes = [None if each is None else each.dtype for each in (x, residual)]
    kinds = {each.dtype for each in (shift, weight, bias) if each is not None}
    ctx.sums_dtype = kinds.pop() if len(kinds) == 1 else torch.float32


def _backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None, _: Any) -> tuple[Any, ...]:
    x, weight, statistics = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[place] for place in (3, 4, 2)]
    # A branch in 16 bits gets its gradient from the same pass as a residual stream in 32.
    copy_dtype = next((dtype for dtype in ctx.dtypes if dtype not in (None, x.dtype)), None)
    d_x, d_copy, sums = _norm_backward(
        torch.zeros_like(x) if d_out is None else d_out,
        None if ctx.dtypes[1] is None else d_total,
        x, weight, statistics, copy_dtype, wanted, ctx.sums_dtype,
    )  # fmt: skip
    rows = iter(sums.unbind())
    d_weight, d_bias, d_shift = (next(rows) if asked else None for asked in wanted)
    terms = (dtype and (d_copy if dtype == copy_dtype else d_x) for dtype in ctx.dtypes)
    return *terms, d_shift, d_weight, d_bias, None, None, None


_norm.register_autograd(_backward, _remember)


def norm(
    x: Tensor, residual: Tensor | None, shift: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, eps: float | None, centred: bool, dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The norm of x + shift + residual, and that sum. `shift` is the bias of a layer before it."""
    require_floats(x=x, residual=residual, weight=weight, bias=bias)
    require_shape(x.shape, residual=residual)
    require_shape(x.shape[-1:], shift=shift, weight=weight, bias=bias)
    if not 0 < x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"A norm takes widths from 1 to {MAX_WIDTH}, not {x.shape[-1]}.")
    summed = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    eps = torch.finfo(torch.float32).eps if eps is None else float(eps)
    out, total, _ = _norm(x, residual, shift, weight, bias, eps, centred, dtype or summed)
    return out, x if residual is None else total


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.rms_norm` over the last dimension, in `dtype` or else that of `x`."""
    return norm(x, None, None, weight, None, eps, False, dtype)[0]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.layer_norm` over the last dimension, in `dtype` or else that of `x`."""
    return norm(x, None, None, weight, bias, eps, True, dtype)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)`, and that sum."""
    return norm(x, residual, None, weight, None, eps, False, dtype)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual)`, and that sum."""
    return norm(x, residual, None, weight, bias, eps, True, dtype)
