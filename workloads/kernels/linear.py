"""Linear layers that share an input, without the passes that only cast, join and add.

Under autocast they become one matmul, whose weights are joined as they are cast, and the weights'
gradient comes out of its matmul in float32. Weights that need no cast stay where they are: their
matmuls write side by side, and add up the input's gradient. The weights' is one matmul either way.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .internals import operator
from .launching import LAUNCHED, as_rows, computed_in

_capability = functools.cache(torch.cuda.get_device_capability)


def multiply(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """Writes or adds a @ b to `out`, which may be float32 where the factors have 16 bits."""
    wider: dict[str, Any] = {}
    if out.dtype != a.dtype:
        # Only cuBLAS widens the result itself, from Ampere on.
        if a.is_cuda and _capability(a.device) >= (8, 0):
            wider = {"out_dtype": out.dtype}
        else:
            a, b = a.to(out.dtype), b.to(out.dtype)
    return torch.addmm(out, a, b, **wider, out=out) if add else torch.mm(a, b, **wider, out=out)


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """A weight that FSDP has gathered may ask for its gradient as that is reduced."""
    return getattr(weight, "reduced_in", weight.dtype)


def _rows(joined: Tensor, heights: list[int]) -> Sequence[Tensor]:
    return joined.split_with_sizes(heights) if len(heights) > 1 else [joined]


def _joined_like(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    height = sum(weight.shape[0] for weight in weights)
    return weights[0].new_empty((height, weights[0].shape[1]), dtype=dtype)


@operator("join_weights", _joined_like)
def _join_weights(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Apart from the matmul, so that selective checkpointing keeps that and repeats this."""
    if len(weights) == 1:
        return weights[0].to(dtype, copy=True, memory_format=torch.contiguous_format)
    joined = _joined_like(weights, dtype)
    for part, weight in zip(_rows(joined, [own.shape[0] for own in weights]), weights, strict=True):
        part.copy_(weight)
    return joined


def _output(x: Tensor, parts: list[Tensor], bias: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], sum(part.shape[0] for part in parts)))


def _columns(x: Tensor, parts: list[Tensor]) -> Sequence[Tensor]:
    return x.split([part.shape[0] for part in parts], -1) if len(parts) > 1 else [x]


def _is_one_call(x: Tensor, parts: list[Tensor]) -> bool:
    """Whether torch's matmul gives a dense result. It makes its views faster than Python can."""
    return len(parts) == 1 and x.is_contiguous()


@operator("joined_linear", _output)
def _joined_linear(x: Tensor, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    LAUNCHED["joined_linear"] += 1
    if bias is None and _is_one_call(x, parts):
        return F.linear(x, parts[0])
    out, rows = _output(x, parts, bias), as_rows(x)
    biases: Sequence[Tensor | None] = [None] * len(parts)
    biases = biases if bias is None else _columns(bias.to(x.dtype), parts)
    for part, term, place in zip(parts, biases, _columns(as_rows(out), parts), strict=True):
        if term is None:
            torch.mm(rows, part.T, out=place)
        else:
            torch.addmm(term, rows, part.T, out=place)
    return out


def _input_like(d_out: Tensor, parts: list[Tensor]) -> Tensor:
    return d_out.new_empty((*d_out.shape[:-1], parts[0].shape[1]))


@operator("input_gradient", _input_like)
def _input_gradient(d_out: Tensor, parts: list[Tensor]) -> Tensor:
    if _is_one_call(d_out, parts):
        return d_out.matmul(parts[0])
    d_x = _input_like(d_out, parts)
    rows = as_rows(d_x)
    for number, own in enumerate(_columns(as_rows(d_out), parts)):
        multiply(own, parts[number], rows, add=number > 0)
    return d_x


def _weight_like(d_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((d_out.shape[-1], x.shape[-1]), dtype=dtype)


@operator("weight_gradient", _weight_like)
def _weight_gradient(d_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    return multiply(as_rows(d_out).T, as_rows(x), _weight_like(d_out, x, dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        parts = list(weights)
        if weights[0].dtype != x.dtype:
            parts = [_join_weights(parts, x.dtype)]
        ctx.save_for_backward(x, *parts)
        ctx.sizes = [weight.shape[0] for weight in weights]
        ctx.dtype = gradient_dtype(weights[0]) if weights[0].dtype == x.dtype else torch.float32
        return _joined_linear(x, parts, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, *parts), (of_x, of_bias, *of_weights) = ctx.saved_tensors, ctx.needs_input_grad
        d_weights: Sequence[Tensor | None] = [None] * len(ctx.sizes)
        if any(of_weights):
            d_weights = _rows(_weight_gradient(d_out, x, ctx.dtype), ctx.sizes)
        d_bias = d_out.flatten(0, -2).sum(0, dtype=torch.float32) if of_bias else None
        return _input_gradient(d_out, parts) if of_x else None, d_bias, *d_weights


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`F.linear` with the weights one after the other."""
    dtype = computed_in(x)
    if len(weights) == 1 and weights[0].dtype == dtype == gradient_dtype(weights[0]):
        return F.linear(x, weights[0], bias)
    return _Linear.apply(x if x.dtype == dtype else x.to(dtype), bias, *weights)
