"""f(x + bias), or f(x + bias) * value. Backward sums the bias's gradient in the same pass."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import (
    LOG2_E,
    dense,
    launch,
    loop_end,
    multiprocessors,
    note_largest,
    read,
    require_floats,
    require_shape,
    rounded,
    strided,
    write,
)
from .sums import column_sums

# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
ROOT_HALF = tl.constexpr(math.sqrt(0.5))
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def _logistic(power: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^power). A division would take more instructions than all the rest."""
    root = tl.rsqrt(1.0 + tl.exp2(power))
    return root * root


@triton.jit
def _value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "silu":
        share = _logistic(x * -LOG2_E)
        rise = share * (1.0 - share)
    elif KIND == "gelu_tanh":
        share = _logistic(x * (x * x * (-LOG2_E * CUBIC) - LOG2_E * LINEAR))
        rise = share * (1.0 - share) * (x * x * (3 * CUBIC) + LINEAR)
    else:
        share = 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
        rise = NORMAL_PEAK * tl.exp2(x * x * (-0.5 * LOG2_E))
    return x * share, share + x * rise


@triton.jit
def activation_forward_kernel(
    x: tl.tensor, x_stride: tl.tensor, value: tl.tensor, value_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, bias: tl.tensor, largest: tl.tensor,
    rows: tl.tensor, width: tl.tensor, across: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < width)
    inputs = read(x + row * x_stride + column, mask)
    if bias is not None:
        inputs += read(bias + column + row * 0, mask)
    result, _ = _value_and_slope(inputs, KIND)
    if value is not None:
        result *= read(value + row * value_stride + column, mask)
    write(out + row * out_stride + column, result, mask)
    if largest is not None:
        note_largest(largest, rounded(result, out.dtype.element_ty))


@triton.jit
def activation_backward_kernel(
    d_out: tl.tensor, d_out_stride: tl.tensor,
    x: tl.tensor, x_stride: tl.tensor, value: tl.tensor, value_stride: tl.tensor,
    d_x: tl.tensor, d_x_stride: tl.tensor, d_value: tl.tensor, d_value_stride: tl.tensor,
    bias: tl.tensor, parts: tl.tensor, parts_stride: tl.tensor, largest: tl.tensor,
    rows: tl.tensor, width: tl.tensor, across: tl.tensor, down: tl.tensor, rounds: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Without an `x` it only copies. With `parts`, each program loops and sums its columns."""
    program = tl.program_id(0)
    band = (program // across).to(tl.int64)
    column = (program % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if bias is not None:
        offset = read(bias + column, column < width)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in tl.range(loop_end(rounds), num_stages=STAGES):
        row = (band + index * down) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < width)
        gradient = read(d_out + row * d_out_stride + column, mask)
        if x is not None:
            inputs = read(x + row * x_stride + column, mask)
            if bias is not None:
                inputs += offset
            result, slope = _value_and_slope(inputs, KIND)
            if value is not None:
                slope *= read(value + row * value_stride + column, mask)
                write(d_value + row * d_value_stride + column, gradient * result, mask)
                if largest is not None:
                    both = tl.abs(gradient) * tl.maximum(tl.abs(result), tl.abs(slope))
                    note_largest(largest, rounded(both, d_x.dtype.element_ty))
            gradient *= slope
        write(d_x + row * d_x_stride + column, gradient, mask)
        total += gradient
    if parts is not None:
        sums = tl.sum(total, 0, keep_dims=True)
        tl.store(parts + band * parts_stride + column, sums, column < width)


def _matrices(*tensors: Tensor | None, by_column: bool) -> tuple[list[Any], int, int]:
    """Each tensor and its stride, then rows and width. One long row is best, where it will do."""
    assert tensors[0] is not None
    rows, width = math.prod(tensors[0].shape[:-1]), tensors[0].shape[-1]
    found = list(map(strided, tensors))
    if not by_column and all(each is None or stride == width for each, stride in found):
        rows, width = 1, rows * width
    return [arg for each, stride in found for arg in (each, stride * (rows != 1))], rows, width


def _halves(x: Tensor, value: Tensor | None, packed: bool) -> tuple[Tensor, Tensor | None]:
    gate, value = x.chunk(2, -1) if packed else (x, value)
    return gate, value


def _output(x: Tensor, value: Tensor | None, bias: Any, kind: str, packed: bool) -> Tensor:
    dtype = x.dtype if value is None else torch.promote_types(x.dtype, value.dtype)
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + packed)), dtype=dtype)


@operator("activation", _output)
def activation(
    x: Tensor, value: Tensor | None, bias: Tensor | None, kind: str, packed: bool
) -> Tensor:
    """`kind` is silu, gelu or gelu_tanh. A `packed` x has the value as its second half."""
    return _activate(x, value, bias, kind, packed, None)


def _activate(
    x: Tensor, value: Tensor | None, bias: Tensor | None, kind: str, packed: bool,
    largest: Tensor | None,
) -> Tensor:  # fmt: skip
    out = _output(x, value, bias, kind, packed)
    matrices, rows, width = _matrices(*_halves(x, value, packed), out, by_column=bias is not None)
    tile = tiles.elementwise(width) if largest is None else tiles.with_largest(width)
    across = tiles.ceil_div(width, tile.columns)
    launch(
        activation_forward_kernel, across * tiles.ceil_div(rows, tile.rows),
        *matrices, dense(bias), largest, rows, width, across,
        KIND=kind, ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return out


def bands(rows: int, width: int, device: torch.device) -> int:
    """Among how many programs to divide the rows, where each sums its columns."""
    tile = tiles.elementwise_with_sums(width)
    fit = tile.resident * multiprocessors(device) // max(1, tiles.ceil_div(width, tile.columns))
    return min(tiles.ceil_div(rows, tile.rows), max(1, fit))


def pass_back(
    d_out: Tensor, d_x: Tensor, parts: Tensor | None, x: Tensor | None = None,
    value: Tensor | None = None, d_value: Tensor | None = None, bias: Tensor | None = None,
    kind: str = "", largest: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills `d_x` and `d_value`, and each row of `parts` with a share of d_x's column sums."""
    by_column = bias is not None or parts is not None
    matrices, rows, width = _matrices(d_out, x, value, d_x, d_value, by_column=by_column)
    tile = tiles.elementwise(width) if parts is None else tiles.elementwise_with_sums(width)
    tile = tile if largest is None else tiles.with_largest(width)
    across = tiles.ceil_div(width, tile.columns)
    down = tiles.ceil_div(rows, tile.rows) if parts is None else len(parts)
    launch(
        activation_backward_kernel, across * down,
        *matrices, dense(bias), parts, 0 if parts is None else parts.stride(0), largest,
        rows, width, across, down, tiles.ceil_div(rows, max(1, down) * tile.rows),
        KIND=kind, ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip


def _gradients(
    d_out: Any, x: Tensor, value: Tensor | None, bias: Tensor | None, kind: str, packed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    d_x, d_value, d_bias = (
        x.new_empty(0) if each is None else each.new_empty(each.shape) for each in (x, value, bias)
    )
    return d_x, d_value, d_bias


@operator("activation_backward", _gradients)
def _activation_backward(
    d_out: Tensor, x: Tensor, value: Tensor | None, bias: Tensor | None, kind: str, packed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    d_x, d_value, d_bias = _gradients(d_out, x, value, bias, kind, packed)
    d_first, d_second = _halves(d_x, None if value is None else d_value, packed)
    parts, width = None, d_out.shape[-1]
    if bias is not None:
        count = bands(math.prod(x.shape[:-1]), width, x.device)
        parts = x.new_empty((count, width), dtype=torch.float32)
    pass_back(d_out, d_first, parts, *_halves(x, value, packed), d_second, bias, kind)
    return d_x, d_value, d_bias if parts is None else column_sums(parts, d_bias)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    pairs = zip(inputs, _activation_backward(d_out, *inputs, *ctx.options), strict=True)
    return *(None if given is None else gradient for given, gradient in pairs), None, None


activation.register_autograd(_backward, _remember)


def _scalar(x: Tensor) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


@operator("gate_and_largest", lambda x, kind: (_output(x, None, None, kind, True), _scalar(x)))
def gate_and_largest(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Of a packed `x`, with the result's largest magnitude. It has no gradient of its own."""
    largest = _scalar(x).zero_()
    return _activate(x, None, None, kind, True, largest), largest


@operator("gate_and_largest_backward", lambda d_out, x, kind: (x.new_empty(x.shape), _scalar(x)))
def gate_and_largest_backward(d_out: Tensor, x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    d_x, largest = x.new_empty(x.shape), _scalar(x).zero_()
    d_gate, d_value = _halves(d_x, None, True)
    pass_back(d_out, d_gate, None, *_halves(x, None, True), d_value, None, kind, largest)
    return d_x, largest


def gated(gate: Tensor, value: Tensor | None, kind: str) -> Tensor:
    require_floats(gate=gate, value=value)
    require_shape(gate.shape, value=value)
    if value is None and gate.shape[-1] % 2:
        raise ValueError(f"Gate and value in one tensor need an even width, not {gate.shape[-1]}.")
    return activation(gate, value, None, kind, value is None)


def swiglu(gate: Tensor, value: Tensor | None = None) -> Tensor:
    """silu(gate) * value. Without `value`, the two are the halves of gate's last dimension."""
    return gated(gate, value, "silu")


def geglu(gate: Tensor, value: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """As `swiglu`, with `F.gelu(gate, approximate=approximate)`."""
    if approximate not in ("tanh", "none"):
        raise ValueError(f"approximate must be 'tanh' or 'none', not {approximate!r}.")
    return gated(gate, value, "gelu_tanh" if approximate == "tanh" else "gelu")
