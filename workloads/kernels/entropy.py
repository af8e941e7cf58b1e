"""Cross entropy of logits. Forward reads them once, and backward reads them and writes once."""

import math
from typing import Any

import torch
from torch import Tensor

from . import tiles
from .launching import as_rows, bound, launch, require_floats, require_shape
from .softmax import entropy_backward_kernel, entropy_forward_kernel, entropy_total_kernel


def _outputs(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    loss, statistics, share = (
        logits.new_empty(shape, dtype=torch.float32)
        for shape in (
            target.shape if reduction == "none" else (),
            (target.numel(), 2),
            (0,) if reduction == "none" else (),
        )
    )
    return loss, statistics, share


def reduce(
    losses: Tensor, targets: Tensor, ignore_index: int, mean: bool, loss: Tensor, share: Tensor
) -> None:
    """Fills `loss`, and `share` with the weight that each token has in it."""
    launch(
        entropy_total_kernel, 1, losses, targets, loss, share, bound(len(losses)), ignore_index,
        MEAN=mean, COLUMNS=4096, num_warps=16,
    )  # fmt: skip


@torch.library.custom_op("orchestrator::cross_entropy", mutates_args=())
def _cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    loss, statistics, share = _outputs(logits, target, ignore_index, reduction, smoothing)
    rows, targets = as_rows(logits), target.flatten().contiguous()
    losses = loss if reduction == "none" else loss.new_empty(len(rows))
    tile = tiles.softmax(rows.shape[1])
    launch(
        entropy_forward_kernel, len(rows),
        rows, rows.stride(0), targets, losses, statistics, ignore_index, smoothing or None,
        WIDTH=rows.shape[1], COLUMNS=tile.columns, num_warps=tile.warps,
        ALIGNED=math.gcd(rows.data_ptr(), rows.stride(0)) % 16 == 0,
    )  # fmt: skip
    if reduction != "none":
        reduce(losses, targets, ignore_index, reduction == "mean", loss, share)
    return loss, statistics, share


@torch.library.custom_op("orchestrator::cross_entropy_backward", mutates_args=())
def _cross_entropy_backward(
    d_loss: Tensor, logits: Tensor, target: Tensor, statistics: Tensor, share: Tensor,
    ignore_index: int, smoothing: float,
) -> Tensor:  # fmt: skip
    d_logits, rows = logits.new_empty(logits.shape), as_rows(logits)
    factors = d_loss.flatten().expand(len(rows))
    tile = tiles.elementwise(rows.shape[1])
    launch(
        entropy_backward_kernel, len(rows) * tiles.ceil_div(rows.shape[1], tile.columns),
        rows, rows.stride(0), target.flatten().contiguous(), statistics.contiguous(),
        factors, factors.stride(0), share if share.numel() else None, d_logits,
        ignore_index, smoothing or None,
        WIDTH=rows.shape[1], COLUMNS=tile.columns, num_warps=max(1, tile.warps // tile.rows),
    )  # fmt: skip
    return d_logits


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, ctx.ignore_index, _, ctx.smoothing = inputs
    ctx.save_for_backward(logits, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    saved = (*ctx.saved_tensors, ctx.ignore_index, ctx.smoothing)
    return None if d_loss is None else _cross_entropy_backward(d_loss, *saved), *[None] * 4


_cross_entropy.register_fake(_outputs)
_cross_entropy_backward.register_fake(lambda d_loss, logits, *_: logits.new_empty(logits.shape))
_cross_entropy.register_autograd(_backward, setup_context=_remember)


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
) -> Tensor:
    """`F.cross_entropy` in float32, with the classes in the last dimension.

    A target that is neither a class nor `ignore_index` gives NaN.
    """
    require_floats(logits=logits)
    require_targets(target, logits.shape[:-1], logits.shape[-1], label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    return _cross_entropy(logits, target, ignore_index, reduction, label_smoothing)[0]
