"""Matmuls."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Unsupported
from .inputs import Maker, eager_and_compiled
from .packages import under_flaggems
from .specs import MatmulSpec


def build(spec: MatmulSpec, request: OpRequest) -> Operator:
    make, kind = Maker(request), spec.kind
    if kind == "fp8_mm":
        return _fp8(make)

    def second(*shape: int) -> Tensor:
        if spec.second == "row_major" or len(shape) < 2:
            return make.normal(*shape, std=1 / math.sqrt(shape[max(-2, -len(shape))]))
        return make.weight(*shape[:-2], shape[-1], shape[-2]).mT

    # A complex multiply-add is four real ones.
    product = (8 if make.dtype.is_complex else 2) * math.prod(make.shape)
    function: Callable[..., Any] = getattr(torch, kind)
    flops = Flops(product, 2 * product)
    if kind == "einsum":
        sizes = dict(zip(spec.letters, make.shape, strict=True))
        operands, _, result = spec.equation.partition("->")
        left, right = operands.split(",")
        args = [make.normal(*map(sizes.__getitem__, left)), second(*map(sizes.__getitem__, right))]
        function = partial(torch.einsum, spec.equation)
        # A letter that only one operand has is summed out first, and costs no matmul.
        kept = set(result) | (set(left) & set(right))
        product = product // math.prod(make.shape) * math.prod(map(sizes.__getitem__, kept))
        flops = Flops(product, 2 * product)
    elif kind == "mv":
        args = [make.weight(*make.shape), make.normal(make.shape[1])]
    else:
        *batch, m, n, k = make.shape
        args = [make.normal(*batch, m, k), second(*batch, k, n)]
        if kind == "addmm":
            args.insert(0, make.normal(m, n))
            flops = Flops(product + m * n, 2 * product)
    return Operator(
        variants=eager_and_compiled(function, flaggems=lambda: under_flaggems(function, kind)),
        inputs=Batch(tuple(args)),
        flops=flops,
        matrix_dtype=make.dtype_name,
    )


def _fp8(make: Maker) -> Operator:
    """Operands in e4m3 with one scale each. The case's dtype is that of the output."""
    if make.device.type == "cuda" and torch.cuda.get_device_capability(make.device) < (8, 9):
        raise Unsupported("FP8 needs an Ada or Hopper GPU, or a later one")
    m, n, k = make.shape
    a, b = (make.normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    scales = [torch.full((), scale, device=make.device) for scale in (1.0, k**-0.5)]

    def product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=make.dtype)

    return Operator(
        variants=eager_and_compiled(product),
        inputs=Batch((a, b.t(), *scales)),
        differentiable=(),
        flops=Flops(2 * m * n * k, None),
        matrix_dtype="float8_e4m3fn",
        exact=lambda a, b, scale_a, scale_b: a.float() @ b.float() * (scale_a * scale_b),
    )
