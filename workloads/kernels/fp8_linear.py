"""Linear layers in FP8, by torchao's tensorwise recipe.

Inputs and weights are e4m3 and gradients e5m2, each scaled by its own largest magnitude. cuBLAS
takes FP8 operands only with the summed dimension dense, so a tensor is needed by rows and by
columns. One pass writes both, and layers that share an input share that pass and their matmuls.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .activations import gate_and_largest, gate_and_largest_backward, gated
from .fp8 import require_fp8
from .internals import operator, saves_plainly, scaled_mm, take_saved
from .launching import as_rows, computed_in, launch, note_largest, read, rounded
from .linear import gradient_dtype
from .remaking import Origin, origin_of, remakeable

FORWARD, GRADIENT = torch.float8_e4m3fn, torch.float8_e5m2
# FP8 matmuls take no other sizes. Tokens are padded with zeros where they are summed over.
MULTIPLE = 16


@triton.jit
def largest_kernel(
    x: tl.tensor, stride: tl.tensor, largest: tl.tensor,
    height: tl.tensor, width: tl.tensor, across: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    note_largest(largest, read(x + row * stride + column, (row < height) & (column < width)))


@triton.jit
def fp8_cast_kernel(
    x: tl.tensor, stride: tl.tensor, largest: tl.tensor, inverse: tl.tensor,
    by_rows: tl.tensor, by_columns: tl.tensor, column_stride: tl.tensor,
    height: tl.tensor, padded: tl.tensor, width: tl.tensor, across: tl.tensor,
    MOST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # From the end, which the kernel before this one has left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask, most = (row < height) & (column < width), tl.load(largest)
    scale = tl.div_rn(tl.full((), MOST, tl.float32), tl.where(most < 1e-12, 1e-12, most))
    if program == 0:
        tl.store(inverse, tl.div_rn(tl.full((), 1.0, tl.float32), scale))
    scaled = read(x + row * stride + column, mask) * scale
    if by_rows is not None:
        values = rounded(scaled, by_rows.dtype.element_ty)
        tl.store(by_rows + row * width + column, values, mask)
    if by_columns is not None:
        # The sum keeps this cast apart from the one above. If they are one, ptxas 12 may get every
        # fourth byte of the transpose wrong: https://github.com/triton-lang/triton/issues/11111
        values = rounded(scaled + 0.0, by_columns.dtype.element_ty)
        inside = (row < padded) & (column < width)
        tl.store(by_columns + column * column_stride + row, values, inside)


def _scalar(parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty((), dtype=torch.float32)


@operator("fp8_largest", _scalar)
def _largest(parts: list[Tensor]) -> Tensor:
    largest = _scalar(parts).zero_()
    for matrix in map(as_rows, parts):
        (height, width), tile = matrix.shape, tiles.with_largest(matrix.shape[1])
        across = tiles.ceil_div(width, tile.columns)
        launch(
            largest_kernel, across * tiles.ceil_div(height, tile.rows),
            matrix, matrix.stride(0), largest, height, width, across,
            ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
        )  # fmt: skip
    return largest


def _layouts(
    parts: list[Tensor], largest: Any, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor, Tensor, Tensor]:
    width = parts[0].shape[-1]
    height = sum(part.numel() // width for part in parts)
    padded = (height + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    by_rows = parts[0].new_empty((height, width) if rows else 0, dtype=dtype)
    by_columns = parts[0].new_empty((width, padded) if columns else 0, dtype=dtype)
    return by_rows, by_columns, _scalar(parts)


@operator("fp8_cast", _layouts)
def _cast(
    parts: list[Tensor], largest: Tensor, dtype: torch.dtype, rows: bool, columns: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts one below the other, their transpose, and the factor that undoes the scale."""
    require_fp8(largest.device)
    by_rows, by_columns, inverse = _layouts(parts, largest, dtype, rows, columns)
    tile, start = tiles.transposing(), 0
    for matrix in map(as_rows, parts):
        height, width = matrix.shape
        padded = tiles.ceil_div(height, MULTIPLE) * MULTIPLE
        across = tiles.ceil_div(width, tile.columns)
        launch(
            fp8_cast_kernel, across * tiles.ceil_div(padded, tile.rows),
            matrix, matrix.stride(0), largest, inverse,
            by_rows[start:] if rows else None, by_columns[:, start:] if columns else None,
            by_columns.stride(0), height, padded, width, across,
            MOST=torch.finfo(dtype).max, ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
        )  # fmt: skip
        start += height
    return by_rows, by_columns, inverse


def _forward(
    ctx: Any, x: Tensor, largest: Tensor | None, origin: Origin | None, learns: bool,
    weights: list[Tensor],
) -> tuple[Tensor, list[Any]]:  # fmt: skip
    """The output, and what to save. The weights are cast again in backward, as FSDP frees them."""
    largest = _largest([x]) if largest is None else largest
    remakes = origin if learns else None
    by_rows, by_columns, inverse = _cast([x], largest, FORWARD, True, learns and not remakes)
    of_weights = _largest(weights)
    joined, _, joined_inverse = _cast(weights, of_weights, FORWARD, True, False)
    out = scaled_mm(by_rows, joined.T, inverse, joined_inverse, x.dtype, fast=True)
    ctx.count, ctx.learns, ctx.dtype = len(weights), learns, gradient_dtype(weights[0])
    ctx.make = remakes.make if remakes else None
    kept = (largest, *remakes.inputs) if remakes else (by_columns, inverse)
    return out, [of_weights, *weights, *kept]


def _cast_gradient(ctx: Any, d_out: Tensor, largest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _cast([d_out], largest, GRADIENT, ctx.needs_input_grad[0], ctx.learns)


def _backward(
    ctx: Any, gradient: tuple[Tensor, Tensor, Tensor], dtype: torch.dtype, saved: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """The gradients of the input and of each weight."""
    by_rows, by_columns, inverse = gradient
    weights, kept = list(saved[1 : 1 + ctx.count]), saved[1 + ctx.count :]
    d_x, d_weights = None, [None] * len(weights)
    if ctx.learns:
        if ctx.make is not None:
            kept = _cast([ctx.make(*kept[1:])], kept[0], FORWARD, False, True)[1:]
        whole = scaled_mm(by_columns, kept[0].T, inverse, kept[1], ctx.dtype, fast=False)
        d_weights = whole.split([weight.shape[0] for weight in weights])
    if ctx.needs_input_grad[0]:
        _, joined, joined_inverse = _cast(weights, saved[0], FORWARD, False, True)
        d_x = scaled_mm(by_rows, joined.T, inverse, joined_inverse, dtype, fast=False)
    return d_x, *d_weights


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, largest: Tensor | None, origin: Origin | None, learns: bool,
        *weights: Tensor,
    ) -> Tensor:  # fmt: skip
        out, saved = _forward(ctx, x, largest, origin, learns, list(weights))
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gradient = _cast_gradient(ctx, d_out, _largest([d_out]))
        d_x, *d_weights = _backward(ctx, gradient, d_out.dtype, ctx.saved_tensors)
        return d_x, None, None, None, *d_weights


class _Gated(torch.autograd.Function):
    """The activation's kernels find the largest magnitudes, in forward and in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kind: str, origin: Origin | None, learns: bool,
        shown: list[Tensor] | None, gate: Tensor, up: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """`shown` gets the activation's input. As an output, it would be sent a zero gradient."""
        both, saved = _forward(ctx, x, None, origin, learns, [gate, up])
        out, largest = gate_and_largest(both, kind)
        ctx.save_for_backward(both, *saved)
        ctx.mark_non_differentiable(largest)
        ctx.kind = kind
        if shown is not None:
            shown.append(both)
        return out, largest

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # A step's memory peaks here, so each of the two large tensors goes as soon as it can.
        both, *saved = take_saved(ctx)
        d_both, largest = gate_and_largest_backward(d_out, both, ctx.kind)
        del both
        gradient = _cast_gradient(ctx, d_both, largest)
        del d_both
        d_x, *d_weights = _backward(ctx, gradient, d_out.dtype, saved)
        return d_x, None, None, None, None, *d_weights


def _learn(weights: Sequence[Tensor]) -> bool:
    if any(size % MULTIPLE for weight in weights for size in weight.shape):
        shapes = ", ".join(str(list(weight.shape)) for weight in weights)
        raise ValueError(f"FP8 needs weights whose sizes {MULTIPLE} divides, unlike {shapes}.")
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def _rows(x: Tensor) -> tuple[Tensor, Origin | None]:
    dtype = computed_in(x)
    return x.to(dtype).flatten(0, -2), origin_of(x) if x.dtype == dtype else None


def fp8_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, largest: Tensor | None = None
) -> Tensor:
    """`F.linear` with the weights one after the other. `largest` is that of `x`, if it is known."""
    rows, origin = _rows(x)
    out = _Fp8Linear.apply(rows, largest, origin, _learn(weights), *weights)
    out = out.unflatten(0, x.shape[:-1])
    return out if bias is None else out + bias.to(out.dtype)


def fp8_gated(x: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The first half of a gated MLP, and its largest magnitude for the second."""
    (rows, origin), learns = _rows(x), _learn((gate, up))
    shown = list[Tensor]() if saves_plainly() and (learns or rows.requires_grad) else None
    out, largest = _Gated.apply(rows, kind, origin, learns, shown, gate, up)
    out = out.unflatten(0, x.shape[:-1])
    if shown:
        remakeable(out, lambda both: gated(both, None, kind), shown[0])
    return out, largest
