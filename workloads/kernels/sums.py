"""Adds up the column sums of many programs, in the same order every time."""

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .launching import launch, loop_end, read, write


@triton.jit
def column_sums_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, loop_end(count), ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total += read(parts + row * width + column[None, :], (row < count) & (column < width))
    write(out + column, tl.sum(total, 0), column < width)


def column_sums(parts: Tensor, out: Tensor) -> Tensor:
    """Over the first dimension of a dense tensor, into `out`."""
    tile = tiles.column_sums()
    launch(
        column_sums_kernel, tiles.ceil_div(out.numel(), tile.columns),
        parts, out, parts.shape[0], out.numel(),
        ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return out
