"""Pointwise operators, and any other function of torch that takes one or two tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..base import Batch, Flops
from .base import Operator, OpRequest, Unsupported
from .inputs import Maker, eager_and_compiled
from .packages import under_flaggems
from .specs import PointwiseSpec

NAMESPACES = ("", "nn.functional.", "special.", "linalg.", "fft.", "ops.aten.")
SCALAR = 3
_FLAGGEMS_NAMES = {"div": "true_divide"}


def find_function(name: str) -> Callable[..., Any] | None:
    for namespace in NAMESPACES:
        found: Any = torch
        for part in (namespace + name.removeprefix("torch.")).split("."):
            found = getattr(found, part, None)
        if callable(found) and not isinstance(found, type):
            return found
    return None


def function_names() -> list[str]:
    modules = (torch, torch.nn.functional, torch.special, torch.linalg, torch.fft)
    return [name for module in modules for name in vars(module) if name[0].islower()]


def build(spec: PointwiseSpec, request: OpRequest) -> Operator:
    make, form = Maker(request), spec.effective_form
    function = find_function(spec.function.removesuffix("_") + "_" * (form == "inplace"))
    if function is None and form == "inplace":
        function = getattr(torch.Tensor, f"{spec.stem}_", None)
    if function is None:
        raise Unsupported(f"torch has no {form} form of {spec.stem}")
    values = make.positive if spec.values == "positive" else make.normal
    args: list[Any] = [values(*make.shape) for _ in range(2 if spec.operands == "binary" else 1)]
    read_bytes = sum(tensor.nbytes for tensor in args)
    if spec.operands == "scalar":
        args.append(SCALAR)

    call, forward_bytes = function, None
    if form == "out" and not make.meta:
        result = function(*args)
        args.append(torch.zeros_like(result))
        call, forward_bytes = partial(_into_last, function), read_bytes + result.nbytes
    writes = form != "plain"
    stem = _FLAGGEMS_NAMES.get(spec.stem, spec.stem)
    per_element = spec.flops_per_element
    return Operator(
        variants=eager_and_compiled(
            call, writes, flaggems=lambda: under_flaggems(call, stem, writes)
        ),
        inputs=Batch(tuple(args)),
        differentiable=() if writes else None,
        flops=None if per_element is None else Flops(per_element * math.prod(make.shape), None),
        forward_bytes=forward_bytes,
        bytes_known=not spec.stem.endswith("_like"),
    )


def _into_last(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args[:-1], out=args[-1])
    except TypeError as error:
        raise Unsupported(f"it has no out= form: {error}") from None
