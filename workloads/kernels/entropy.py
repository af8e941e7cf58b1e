"""Cross entropy of logits.

Forward can write the gradient of a row while L2 still holds it. That is right for a loss that is
not scaled, and backward then has nothing to do. Otherwise backward reads the logits again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import tiles
from .internals import operator
from .launching import as_rows, launch, require_floats, require_shape, strided
from .softmax import (
    entropy_and_gradient_kernel,
    entropy_backward_kernel,
    entropy_forward_kernel,
    entropy_total_kernel,
)


def _outputs(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    loss, statistics, share = (
        logits.new_empty(shape, dtype=torch.float32)
        for shape in (
            target.shape if reduction == "none" else (),
            (target.numel(), 2),
            (0,) if reduction == "none" else (),
        )
    )
    return loss, statistics, share, logits.new_empty(logits.shape if with_gradient else 0)


def reduce(
    losses: Tensor | None, targets: Tensor, ignore_index: int, mean: bool,
    loss: Tensor | None, share: Tensor,
) -> None:  # fmt: skip
    """Fills `share` with the weight that each token has in the loss, and `loss` if it is given."""
    launch(
        entropy_total_kernel, 1, losses, targets, loss, share, len(targets), ignore_index,
        MEAN=mean, COLUMNS=8192, num_warps=32,
    )  # fmt: skip


def _aligned(rows: Tensor) -> bool:
    return math.gcd(rows.data_ptr(), rows.stride(0)) % 16 == 0


def losses_and_gradient(
    rows: Tensor, targets: Tensor, losses: Tensor, statistics: Tensor | None, share: Tensor,
    d_rows: Tensor | None, ignore_index: int, smoothing: float,
) -> None:  # fmt: skip
    tile = tiles.softmax_and_gradient(rows.shape[1])
    launch(
        entropy_and_gradient_kernel, len(rows),
        rows, rows.stride(0), targets, losses, statistics, share, *strided(d_rows),
        ignore_index, smoothing or None,
        WIDTH=rows.shape[1], COLUMNS=tile.columns, ALIGNED=_aligned(rows), num_warps=tile.warps,
    )  # fmt: skip


@operator("cross_entropy", _outputs)
def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    outputs = _outputs(logits, target, ignore_index, reduction, smoothing, with_gradient)
    loss, statistics, share, d_logits = outputs
    rows, targets, mean = as_rows(logits), target.flatten().contiguous(), reduction == "mean"
    losses = loss if reduction == "none" else loss.new_empty(len(rows))
    if with_gradient:
        reduce(None, targets, ignore_index, mean, None, share)
        losses_and_gradient(
            rows, targets, losses, statistics, share, d_logits, ignore_index, smoothing
        )
    else:
        tile = tiles.softmax(rows.shape[1])
        launch(
            entropy_forward_kernel, len(rows),
            rows, rows.stride(0), targets, losses, statistics, ignore_index, smoothing or None,
            WIDTH=rows.shape[1], COLUMNS=tile.columns, ALIGNED=_aligned(rows), num_warps=tile.warps,
        )  # fmt: skip
    if reduction != "none":
        reduce(losses, targets, ignore_index, mean, loss, share)
    return outputs


def _fill(
    d_logits: Tensor, filled: bool, d_loss: Tensor, logits: Tensor, target: Tensor,
    statistics: Tensor, share: Tensor, ignore_index: int, smoothing: float,
) -> Tensor:  # fmt: skip
    rows = as_rows(logits)
    factors, tile = d_loss.flatten().expand(len(rows)), tiles.elementwise(rows.shape[1])
    across = tiles.ceil_div(rows.shape[1], tile.columns)
    # Programs that may have nothing to do should be few.
    rounds = across if filled else 1
    launch(
        entropy_backward_kernel, len(rows) * across // rounds,
        rows, rows.stride(0), target.flatten().contiguous(), statistics.contiguous(),
        factors, factors.stride(0), share if share.numel() else None, d_logits,
        ignore_index, smoothing or None, FILLED=filled, WIDTH=rows.shape[1],
        COLUMNS=tile.columns, ROUNDS=rounds, num_warps=max(1, tile.warps // tile.rows),
    )  # fmt: skip
    return d_logits


@operator("cross_entropy_backward", lambda d_loss, logits, *_: logits.new_empty(logits.shape))
def _cross_entropy_backward(
    d_loss: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, share: Tensor,
    ignore_index: int, smoothing: float,
) -> Tensor:  # fmt: skip
    saved = logits, target, statistics, share, ignore_index, smoothing
    return _fill(logits.new_empty(logits.shape), False, d_loss, *saved)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, ctx.ignore_index, _, ctx.smoothing, with_gradient = inputs
    ctx.save_for_backward(logits, target, *output[1:3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.ready = output[3] if with_gradient else None


def _backward(ctx: Any, d_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if d_loss is None:
        return (None,) * 6
    # The gradient is given away, so a second backward through the same graph makes it anew.
    saved, ready, ctx.ready = (*ctx.saved_tensors, ctx.ignore_index, ctx.smoothing), ctx.ready, None
    if type(ready) is Tensor and not torch.is_grad_enabled():
        return _fill(ready, True, d_loss, *saved), *[None] * 5
    return _cross_entropy_backward(d_loss, *saved), *[None] * 5


_cross_entropy.register_autograd(_backward, _remember)


def require_targets(
    target: Tensor, tokens: tuple[int, ...], classes: int, label_smoothing: float
) -> None:
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class indices as int64 or int32, not {target.dtype}.")
    require_shape(tokens, target=target)
    if classes == 0:
        raise ValueError("Cross entropy needs at least one class.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    gradient_in_forward: bool = True,
) -> Tensor:
    """`F.cross_entropy` in float32, with the classes in the last dimension.

    A target that is neither a class nor `ignore_index` gives NaN. Turn `gradient_in_forward` off
    if you scale the loss before backward, or keep several losses waiting for it.
    """
    require_floats(logits=logits)
    require_targets(target, logits.shape[:-1], logits.shape[-1], label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    early = gradient_in_forward and reduction != "none" and not torch.compiler.is_compiling()
    early = early and logits.requires_grad and torch.is_grad_enabled()
    ignored, smoothing = int(ignore_index), float(label_smoothing)
    return _cross_entropy(logits, target, ignored, reduction, smoothing, early)[0]
