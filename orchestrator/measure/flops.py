"""Counts the FLOPs of torch operators as they run."""

import math
import re
from typing import Any

import torch
from torch.utils.flop_counter import conv_flop_count, flop_registry

from ..torch_internals import TorchDispatchMode

# Operators with matmuls inside, for which there is no formula.
_OPAQUE = re.compile("rnn|lstm|gru|attention|transformer|trilinear|grouped_mm|int_mm")
_COLLECTIVES = ("c10d", "_c10d_functional")


class FlopCounter(TorchDispatchMode):
    """Adds up matmuls, convolutions and attention by the built-in models' convention."""

    def __init__(self) -> None:
        super().__init__()
        self.forward = self.backward = 0
        self.in_backward = self.saw_collective = False
        self.unknown: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        flops = self._count(func, args, kwargs or {}, output)
        if not self.in_backward:
            self.forward += flops
        # Inside backward, gradients are on only while a checkpoint is being recomputed.
        elif not torch.is_grad_enabled():
            self.backward += flops
        return output

    def _count(self, func: Any, args: Any, kwargs: Any, output: Any) -> int:
        operator = func.overloadpacket
        name = operator.__name__
        if name.startswith("_scaled_dot_product"):
            # torch's own formulas miss the CPU kernel, and count the recomputation in backward.
            backward = "backward" in name
            query, key, value = args[1:4] if backward else args[:3]
            pairs = math.prod(query.shape[:-1]) * key.shape[-2]
            return (4 if backward else 2) * pairs * (query.shape[-1] + value.shape[-1])
        if name == "convolution_backward":
            # torch's formula for the weight's gradient ignores `groups`.
            (gradient, x, weight), transposed, wanted = args[:3], args[7], args[10]
            forward = conv_flop_count(x.shape, weight.shape, gradient.shape, transposed)
            return forward * sum(wanted[:2])
        if name in ("mv", "dot", "addmv"):
            return 2 * args[1 if name == "addmv" else 0].numel()
        if operator in flop_registry:
            return round(flop_registry[operator](*args, **kwargs, out_val=output))
        if func.namespace in _COLLECTIVES:
            self.saw_collective = True
        elif _OPAQUE.search(name) or func.namespace not in ("aten", "prim", "profiler"):
            self.unknown.add(f"{func.namespace}::{name}")
        return 0
