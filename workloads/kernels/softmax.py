"""The device code of cross entropy: a row's loss, and the gradient of its logits."""

import triton
import triton.language as tl

from .launching import LOG2_E, loop_end, read, rounded, write

LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _absorb(x: tl.tensor, tops: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    higher = tl.maximum(tops, tl.max(x, 1))
    fresh = tl.sum(tl.exp2((x - higher[:, None]) * LOG2_E), 1)
    return higher, totals * tl.exp2((tops - higher) * LOG2_E) + fresh


@triton.jit
def _row_loss(
    logits: tl.tensor, target: tl.tensor, smoothing: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ALIGNED: tl.constexpr, POLICY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The loss, the largest logit, and the log of the sum of exp(logit - largest).

    Each thread keeps a running maximum for every eight logits that it loads, so the loop has no
    barrier and little more than one exponential for a logit.
    """
    lane, eighth = tl.arange(0, COLUMNS // 8)[:, None], tl.arange(0, 8)[None, :]
    column = lane * 8 + eighth if ALIGNED else lane + eighth * (COLUMNS // 8)
    tops = tl.full([COLUMNS // 8], LOWEST, tl.float32)
    totals = tl.zeros([COLUMNS // 8], tl.float32)
    plain = tl.zeros([COLUMNS // 8], tl.float32)
    # Only the last piece is masked, since a mask at an odd place makes every load narrow.
    for start in range(0, WIDTH - WIDTH % COLUMNS, COLUMNS):
        x = tl.load(logits + start + column, eviction_policy=POLICY).to(tl.float32)
        tops, totals = _absorb(x, tops, totals)
        plain += tl.sum(x, 1)
    if WIDTH % COLUMNS:
        inside = column < WIDTH % COLUMNS
        last = read(logits + (WIDTH - WIDTH % COLUMNS) + column, inside)
        tops, totals = _absorb(tl.where(inside, last, -float("inf")), tops, totals)
        plain += tl.sum(last, 1)
    top = tl.max(tops, 0)
    spread = tl.log(tl.sum(totals * tl.exp2((tops - top) * LOG2_E), 0))
    known = (target >= 0) & (target < WIDTH)
    below = top - tl.where(known, read(logits + target, known), float("nan"))
    if smoothing is not None:
        below = (1.0 - smoothing) * below + smoothing * (top - tl.sum(plain, 0) * (1.0 / WIDTH))
    return below + spread, top, spread


@triton.jit
def _gradient(
    x: tl.tensor, column: tl.tensor, target: tl.tensor, top: tl.tensor, spread: tl.tensor,
    smoothing: tl.tensor, factor: tl.tensor, counted: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    chance = tl.exp2((x - top) * LOG2_E - spread * LOG2_E)
    hit = column == target.to(tl.int32)
    if smoothing is None:
        chance = tl.where(hit, chance - 1.0, chance)
    else:
        chance -= tl.where(hit, 1.0 - smoothing, 0.0) + smoothing * (1.0 / WIDTH)
    factor = tl.where((target >= 0) & (target < WIDTH), factor, float("nan"))
    return tl.where(counted, chance * factor, 0.0)


@triton.jit
def entropy_forward_kernel(
    logits: tl.tensor, stride: tl.tensor, targets: tl.tensor, losses: tl.tensor,
    statistics: tl.tensor, ignored: tl.tensor, smoothing: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row).to(tl.int64)
    if target == ignored:
        tl.store(losses + row, 0.0)
        tl.store(statistics + 2 * row + tl.arange(0, 2), 0.0)
    else:
        own = logits + row * stride
        loss, top, spread = _row_loss(own, target, smoothing, WIDTH, COLUMNS, ALIGNED, "")
        tl.store(losses + row, loss)
        tl.store(statistics + 2 * row, top)
        tl.store(statistics + 2 * row + 1, spread)


@triton.jit
def entropy_total_kernel(
    losses: tl.tensor, targets: tl.tensor, total: tl.tensor, share: tl.tensor,
    rows: tl.tensor, ignored: tl.tensor, MEAN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program, in place of the five launches that torch would need."""
    sums = tl.zeros([COLUMNS], tl.float32)
    counts = tl.zeros([COLUMNS], tl.int32)
    for start in range(0, loop_end(rows), COLUMNS):
        row = start + tl.arange(0, COLUMNS)
        if total is not None:
            sums += read(losses + row, row < rows)
        counts += (row < rows) & (tl.load(targets + row, row < rows).to(tl.int64) != ignored)
    count = tl.sum(counts, 0).to(tl.float32) if MEAN else 1.0
    if total is not None:
        tl.store(total, tl.sum(sums, 0) / count)
    tl.store(share, 1.0 / tl.maximum(count, 1.0))


@triton.jit
def entropy_backward_kernel(
    logits: tl.tensor, stride: tl.tensor, targets: tl.tensor, statistics: tl.tensor,
    d_loss: tl.tensor, d_loss_stride: tl.tensor, share: tl.tensor, d_logits: tl.tensor,
    ignored: tl.tensor, smoothing: tl.tensor,
    FILLED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """`FILLED` says that `d_logits` is right already if `d_loss` is 1."""
    across: tl.constexpr = (WIDTH + COLUMNS * ROUNDS - 1) // (COLUMNS * ROUNDS)
    row = (tl.program_id(0) // across).to(tl.int64)
    factor = tl.load(d_loss + row * d_loss_stride)
    if not FILLED or factor != 1.0:
        target = tl.load(targets + row).to(tl.int64)
        top, spread = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)
        if share is not None:
            factor *= tl.load(share)
        for index in range(ROUNDS):
            column = (tl.program_id(0) % across * ROUNDS + index) * COLUMNS + tl.arange(0, COLUMNS)
            x = read(logits + row * stride + column, column < WIDTH)
            x = _gradient(
                x, column, target, top, spread, smoothing, factor, target != ignored, WIDTH
            )
            write(d_logits + row * WIDTH + column, x, column < WIDTH)


@triton.jit
def entropy_and_gradient_kernel(
    logits: tl.tensor, stride: tl.tensor, targets: tl.tensor, losses: tl.tensor,
    statistics: tl.tensor, share: tl.tensor, d_logits: tl.tensor, d_stride: tl.tensor,
    ignored: tl.tensor, smoothing: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """`d_logits`, which may be `logits` or absent, gets `share` times each row's gradient."""
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * stride, tl.load(targets + row).to(tl.int64)
    loss, top, spread = _row_loss(own, target, smoothing, WIDTH, COLUMNS, ALIGNED, "evict_last")
    counted = target != ignored
    tl.store(losses + row, tl.where(counted, loss, 0.0))
    if statistics is not None:
        tl.store(statistics + 2 * row, top)
        tl.store(statistics + 2 * row + 1, spread)
    if d_logits is not None:
        # No thread may overwrite the target's logit before all have read it.
        tl.debug_barrier()
        out, factor = d_logits + row * d_stride, tl.load(share)
        # From the end, which is what L2 is most likely still to hold.
        whole: tl.constexpr = WIDTH // COLUMNS
        if WIDTH % COLUMNS:
            last = whole * COLUMNS + tl.arange(0, COLUMNS)
            tail = tl.load(own + last, last < WIDTH, eviction_policy="evict_first").to(tl.float32)
            tail = _gradient(tail, last, target, top, spread, smoothing, factor, counted, WIDTH)
            tail = rounded(tail, out.dtype.element_ty)
            tl.store(out + last, tail, last < WIDTH, eviction_policy="evict_first")
        for index in range(whole):
            column = (whole - 1 - index) * COLUMNS + tl.arange(0, COLUMNS)
            x = tl.load(own + column, eviction_policy="evict_first").to(tl.float32)
            x = _gradient(x, column, target, top, spread, smoothing, factor, counted, WIDTH)
            tl.store(out + column, rounded(x, out.dtype.element_ty), eviction_policy="evict_first")
