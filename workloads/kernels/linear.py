"""Linear layers under autocast, without the passes that only cast and join.

Several layers on one input become one matmul, whose weights are joined as they are cast. The
gradient of the weights comes out of its matmul in float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .internals import register_fake
from .launching import LAUNCHED, as_rows, computed_in


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Writes or adds a @ b to `out`, which may be float32 where the factors have 16 bits."""
    wider: dict[str, Any] = {}
    if out.dtype != a.dtype:
        # Only cuBLAS widens the result itself, from Ampere on.
        if a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0):
            wider = {"out_dtype": out.dtype}
        else:
            a, b = a.to(out.dtype), b.to(out.dtype)
    return torch.addmm(out, a, b, **wider, out=out) if add else torch.mm(a, b, **wider, out=out)


def _joined_like(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    height = sum(weight.shape[0] for weight in weights)
    return weights[0].new_empty((height, weights[0].shape[1]), dtype=dtype)


@torch.library.custom_op("orchestrator::join_weights", mutates_args=())
def _join_weights(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Apart from the matmul, so that selective checkpointing keeps that and repeats this."""
    joined = _joined_like(weights, dtype)
    for part, weight in zip(joined.split(list(map(len, weights))), weights, strict=True):
        part.copy_(weight)
    return joined


def _output(x: Tensor, joined: Tensor, weights: Any, bias: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], joined.shape[0]))


@torch.library.custom_op("orchestrator::joined_linear", mutates_args=())
def _joined_linear(x: Tensor, joined: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
    """`weights` are there only to receive the gradient of `joined`, in float32."""
    LAUNCHED["joined_linear"] += 1
    out = _output(x, joined, weights, bias)
    if bias is None:
        torch.mm(as_rows(x), joined.T, out=as_rows(out))
    else:
        torch.addmm(bias.to(x.dtype), as_rows(x), joined.T, out=as_rows(out))
    return out


def _weight_like(d_out: Tensor, x: Tensor) -> Tensor:
    return x.new_empty((d_out.shape[-1], x.shape[-1]), dtype=torch.float32)


@torch.library.custom_op("orchestrator::weight_gradient", mutates_args=())
def _weight_gradient(d_out: Tensor, x: Tensor) -> Tensor:
    return multiply(as_rows(d_out).T, as_rows(x), _weight_like(d_out, x))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.sizes = [weight.shape[0] for weight in inputs[2]]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    (x, joined), (of_x, _, of_weights, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
    d_weights: Sequence[Tensor | None] = [None] * len(ctx.sizes)
    if any(of_weights):
        d_weights = _weight_gradient(d_out, x).split(ctx.sizes)
    d_bias = d_out.flatten(0, -2).sum(0, dtype=torch.float32) if of_bias else None
    return d_out @ joined if of_x else None, None, list(d_weights), d_bias


register_fake(_join_weights, _joined_like)
register_fake(_joined_linear, _output)
register_fake(_weight_gradient, _weight_like)
_joined_linear.register_autograd(_backward, setup_context=_remember)


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`F.linear` with the weights one after the other."""
    dtype = computed_in(x)
    if len(weights) == 1 and weights[0].dtype == dtype:
        return F.linear(x, weights[0], bias)
    joined = _join_weights([weight.detach() for weight in weights], dtype)
    return _joined_linear(x.to(dtype), joined, list(weights), bias)
