"""Reductions, scans and softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from ..base import Batch, Flops
from .base import Operator, OpRequest, Unsupported, Variant
from .inputs import Maker, eager_and_compiled
from .packages import liger, under_flaggems
from .specs import ReductionSpec


def build(spec: ReductionSpec, request: OpRequest) -> Operator:
    make, name = Maker(request), spec.function
    shape = (math.prod(make.shape),) if spec.dim is None else make.shape
    dim = -1 if spec.dim is None else spec.dim
    # A sum of values around zero has no relative accuracy that a check could ask for.
    x = make.normal(*shape, mean=0.0 if name == "softmax" else 0.5)
    if name in ("max", "argmax") and not make.meta and x.dtype != torch.bool:
        # Low precision has many ties, and implementations may break them either way.
        lines = x.movedim(dim, -1)
        places = make.indices(lines[..., 0].numel(), shape[dim]).view(*lines.shape[:-1], 1)
        lines.scatter_(-1, places, 16)
    function = getattr(torch, name)

    def reduce(x: Tensor) -> Any:
        whole = spec.dim is None and name not in ("cumsum", "softmax")
        return function(x) if whole else function(x, dim)

    def by_liger() -> Variant:
        if dim not in (-1, len(shape) - 1) or shape[-1] > 65536:
            raise Unsupported("Liger's softmax takes the last dimension, up to 65536 long")
        return Variant(liger().liger_softmax)

    return Operator(
        variants=eager_and_compiled(reduce)
        | {"flaggems": lambda: under_flaggems(reduce, name), "liger": by_liger},
        inputs=Batch((x,)),
        flops=Flops((5 if name == "softmax" else 1) * x.numel(), None),
    )
