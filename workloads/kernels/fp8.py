"""Quantisation to FP8 (e4m3), with a scale for each token or block."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import INTERPRETED, as_rows, launch, read, require_floats, write

# A program holds all that shares a scale.
MAX_BLOCK = 65536


@triton.jit
def fp8_quantise_kernel(
    x: tl.tensor, stride: tl.tensor, values: tl.tensor, scales: tl.tensor,
    blocks: tl.tensor, height: tl.tensor, down: tl.tensor,
    WIDTH: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, COLUMN_MAJOR: tl.constexpr,
    BLOCKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each matrix has `height` rows, and `down` x `across` blocks of HIGH x WIDE."""
    across: tl.constexpr = (WIDTH + WIDE - 1) // WIDE
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    band, place = block // across, block % across
    inner_row = tl.arange(0, ROWS)[None, :, None]
    inner_column = tl.arange(0, COLUMNS)[None, None, :]
    column = place * WIDE + inner_column
    mask = (block < blocks) & (inner_column < WIDE) & (column < WIDTH)
    if HIGH == 1:
        row = band.to(tl.int64)
    else:
        in_matrix = band % down * HIGH + inner_row
        row = (band // down).to(tl.int64) * height + in_matrix
        mask &= (inner_row < HIGH) & (in_matrix < height)
    inputs = read(x + row * stride + column, mask)
    largest = tl.max(tl.max(tl.abs(inputs), 2, keep_dims=True), 1, keep_dims=True)
    scale = tl.maximum(largest, 1e-12) * (1 / 448)
    if POWER_OF_TWO:
        bits = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = bits.to(tl.float32, bitcast=True)
    write(values + row * WIDTH + column, inputs * (1.0 / scale), mask)
    at = (band // down * across + place) * down + band % down if COLUMN_MAJOR else block
    tl.store(scales + at, scale, block < blocks)


def _outputs(
    x: Tensor, high: int, wide: int, power_of_two: bool, column_major: bool
) -> tuple[Tensor, Tensor]:
    *batch, height, width = x.shape
    shape = (*batch, tiles.ceil_div(height, high), tiles.ceil_div(width, wide))
    order = [*range(len(batch)), *(range(len(batch), x.ndim)[:: -1 if column_major else 1])]
    scales = torch.empty_permuted(shape, order, dtype=torch.float32, device=x.device)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales


@functools.cache
def has_fp8(device: torch.device) -> bool:
    native = device.type == "cuda" and not INTERPRETED
    return not native or torch.cuda.get_device_capability(device) >= (8, 9)


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        raise RuntimeError("FP8 needs an Ada GPU or a later one.")


@operator("fp8_quantise", _outputs)
def _fp8_quantise(
    x: Tensor, high: int, wide: int, power_of_two: bool, column_major: bool
) -> tuple[Tensor, Tensor]:
    require_fp8(x.device)
    values, scales = _outputs(x, high, wide, power_of_two, column_major)
    if scales.numel() >= 2**31:
        raise ValueError(f"That is {scales.numel():,} scales, and the limit is 2^31.")
    matrix, rows, columns = as_rows(x), tiles.power_of_two(high), tiles.power_of_two(wide)
    tile = tiles.quantise(rows * columns)
    launch(
        fp8_quantise_kernel, tiles.ceil_div(scales.numel(), tile.rows),
        matrix, matrix.stride(0), values, scales, scales.numel(), x.shape[-2], scales.shape[-2],
        WIDTH=x.shape[-1], HIGH=high, WIDE=wide, POWER_OF_TWO=power_of_two,
        COLUMN_MAJOR=column_major, BLOCKS=tile.rows, ROWS=rows, COLUMNS=columns,
        num_warps=tile.warps,
    )  # fmt: skip
    return values, scales


def fp8_quantise(
    x: Tensor,
    block: Sequence[int] | None = None,
    *,
    power_of_two: bool = False,
    column_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """The values in float8_e4m3fn, and the float32 scales that they are to be multiplied by.

    Each `block` of the last two dimensions has a scale, such as (1, 128) or (128, 128). By default
    each row has. `column_major` is about the memory of the scales. There is no gradient.
    """
    require_floats(x=x)
    if x.ndim < 2:
        raise ValueError(f"x must have two dimensions or more, not the shape {list(x.shape)}.")
    sides = (1, max(1, x.shape[-1])) if block is None else tuple(block)
    if len(sides) != 2 or min(sides) < 1 or math.prod(sides) > MAX_BLOCK:
        raise ValueError(f"A block has two sides and 1 to {MAX_BLOCK} elements, unlike {sides}.")
    return _fp8_quantise(x.detach(), *sides, power_of_two, column_major)
