"""A language model's head and its cross entropy, without ever holding all logits.

Forward takes the tokens in chunks. It turns a chunk's logits into their gradient in place, and
multiplies that out at once. Backward has only to scale what forward has left.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .entropy import losses_and_gradient, reduce, require_targets
from .internals import operator
from .launching import as_rows, computed_in, launch, read, require_floats, require_shape, write
from .linear import multiply

CHUNK_BYTES = 2**30
# The tiles of a matmul have up to this many rows.
TOKEN_STEP = 256
# Probabilities divided by the number of tokens would underflow in float16, before a loss scale
# could lift them. They are multiplied by this instead, and backward divides.
FLOAT16_LIFT = 256.0


@triton.jit
def rescale_kernel(
    values: tl.tensor, factor: tl.tensor, count: tl.tensor,
    COLUMNS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Nothing is read if the factor is 1, as it is for a loss that is not scaled."""
    by = tl.load(factor)
    if by != 1.0:
        for index in range(ROUNDS):
            at = (tl.program_id(0).to(tl.int64) * ROUNDS + index) * COLUMNS + tl.arange(0, COLUMNS)
            write(values + at, read(values + at, at < count) * by, at < count)


def chunk_size(tokens: int, classes: int, itemsize: int) -> int:
    """As few chunks as CHUNK_BYTES allows, all of much the same size."""
    most = max(1, CHUNK_BYTES // (classes * itemsize * TOKEN_STEP)) * TOKEN_STEP
    even = tiles.ceil_div(tokens, max(1, tiles.ceil_div(tokens, most)))
    return max(1, tiles.ceil_div(even, TOKEN_STEP)) * TOKEN_STEP


def _outputs(
    x: Tensor, weight: Tensor, bias: Any, target: Any, ignore_index: int, mean: bool,
    smoothing: float, chunk_tokens: int, fp32_accumulation: bool, wanted: list[bool],
    cast: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    wide = torch.float32
    summed = wide if fp32_accumulation or x.dtype == torch.float16 else weight.dtype
    return (
        x.new_empty((), dtype=wide),
        x.new_empty((), dtype=wide),
        x.new_empty(x.shape if wanted[0] else 0),
        x.new_empty(weight.shape if wanted[1] else 0, dtype=summed),
        x.new_empty(weight.shape[0] if wanted[2] else 0, dtype=wide),
    )


@operator("linear_cross_entropy", _outputs)
def _linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, mean: bool,
    smoothing: float, chunk_tokens: int, fp32_accumulation: bool, wanted: list[bool],
    cast: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The loss, a factor, and the `wanted` gradients of x, weight and bias without that factor."""
    loss, factor, d_x, d_weight, d_bias = _outputs(
        x, weight, bias, target, ignore_index, mean, smoothing, 0, fp32_accumulation, wanted, cast
    )
    rows, targets, classes = as_rows(x), target.flatten().contiguous(), len(weight)
    weight = weight.to(x.dtype) if cast is None else cast
    bias = None if bias is None else bias.to(x.dtype)
    losses, share = loss.new_empty(len(rows)), torch.empty_like(loss)
    reduce(None, targets, ignore_index, mean, None, share)
    if x.dtype == torch.float16:
        torch.div(share, FLOAT16_LIFT, out=factor)
        share.fill_(FLOAT16_LIFT)
    else:
        factor.fill_(1)
    size = chunk_tokens or chunk_size(len(rows), classes, x.itemsize)
    # Rows that start at round addresses, also for a vocabulary of 50,257.
    room = x.new_empty((min(size, len(rows)), tiles.ceil_div(classes, 64) * 64))
    d_bias.zero_()
    for start in range(0, max(1, len(rows)), size):
        own = slice(start, start + size)
        logits = room[: len(rows[own]), :classes]
        torch.mm(rows[own], weight.T, out=logits)
        if bias is not None:
            logits += bias
        d_logits = logits if any(wanted) else None
        losses_and_gradient(
            logits, targets[own], losses[own], None, share, d_logits, ignore_index, smoothing
        )
        if wanted[0]:
            multiply(logits, weight, as_rows(d_x)[own])
        if wanted[1]:
            multiply(logits.T, rows[own], d_weight, add=start > 0)
        if wanted[2]:
            d_bias += logits.sum(0, dtype=torch.float32)
    reduce(losses, targets, ignore_index, mean, loss, share)
    return loss, factor, d_x, d_weight, d_bias


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], inputs[-1])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options, ctx.ready = inputs[4:-1], output[1:]


def _backward(ctx: Any, d_loss: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative. Leave out create_graph.")
    if d_loss is None:
        return (None,) * 11
    # The gradients are given away, so a second backward through the same graph makes them anew.
    (*inputs, cast), ready, ctx.ready = ctx.saved_tensors, ctx.ready, None
    factor, *gradients = ready or _linear_cross_entropy(*inputs, *ctx.options, cast)[1:]
    factor = factor * d_loss
    triples = zip(gradients, inputs, ctx.options[-1], strict=False)
    scaled = [_scaled(g, factor).to(t.dtype) if asked else None for g, t, asked in triples]
    return *scaled, *[None] * 8


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    if type(gradient) is not Tensor:
        # torch.compile is tracing, and will fuse this with whatever follows.
        return gradient.float() * factor
    launch(
        rescale_kernel, tiles.ceil_div(gradient.numel(), 8 * 4096),
        gradient, factor, gradient.numel(), COLUMNS=4096, ROUNDS=8, num_warps=8,
    )  # fmt: skip
    return gradient


_linear_cross_entropy.register_autograd(_backward, _remember)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    fp32_accumulation: bool = False,
    chunk_tokens: int | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target)`. Forward also computes the gradients.

    The weight's gradient is summed over the chunks in the weight's dtype, or with
    `fp32_accumulation` in float32. By default a chunk's logits take up to 1 GiB.
    """
    require_floats(x=x, weight=weight, bias=bias)
    require_shape((weight.shape[0], x.shape[-1]), weight=weight)
    require_shape(weight.shape[:1], bias=bias)
    require_targets(target, x.shape[:-1], weight.shape[0], label_smoothing)
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}.")
    if chunk_tokens is not None and chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}.")
    x = x.to(computed_in(x))
    if computed_in(weight) != x.dtype:
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}. Cast one, or use autocast.")
    learning = torch.is_grad_enabled()
    wanted = [learning and each is not None and each.requires_grad for each in (x, weight, bias)]
    return _linear_cross_entropy(
        x, weight, bias, target, int(ignore_index), reduction == "mean", float(label_smoothing),
        int(chunk_tokens or 0), fp32_accumulation or weight.dtype != x.dtype, wanted, None,
    )[0]  # fmt: skip


def with_cast_weight(x: Tensor, weight: Tensor, cast: Tensor, target: Tensor) -> Tensor:
    """The mean loss under autocast, where `cast` has the weight's values in that dtype."""
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (x, weight)]
    return _linear_cross_entropy(
        x.to(cast.dtype), weight, None, target, -100, True, 0.0, 0, True, [*wanted, False], cast
    )[0]
