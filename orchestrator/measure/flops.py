"""Counts the FLOPs of torch operators as they run."""

import math
import re
from collections import Counter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import conv_flop_count, flop_registry

from ..torch_internals import TorchDispatchMode, in_fake_mode, named_arguments
from ..workloads.models.hollow import attended_share

# Operators with matmuls inside, for which there is no formula.
_OPAQUE = re.compile("rnn|lstm|gru|attention|transformer|trilinear|grouped_mm|int_mm")
_COLLECTIVES = ("c10d", "_c10d_functional")


class FlopCounter(TorchDispatchMode):
    """Adds up matmuls, convolutions and attention by the built-in models' convention."""

    def __init__(self) -> None:
        super().__init__()
        self.forward = self.backward = 0
        self.in_backward = self.saw_collective = self.read_a_value = False
        self.unknown: set[str] = set()
        self._by_dtype = Counter[str]()

    @property
    def matmul_dtype(self) -> str | None:
        """The one that has most of the FLOPs."""
        return max(self._by_dtype, key=self._by_dtype.__getitem__, default=None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # It comes back here with this rank's shards.
        if DTensor in types:
            return NotImplemented
        # Under inference_mode, linear and matmul arrive whole and not as the matmuls they run.
        if torch.is_inference_mode_enabled() and func.overloadpacket not in flop_registry:
            with self:
                if (output := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return output
        output = func(*args, **(kwargs or {}))
        self.read_a_value |= func is torch.ops.aten._local_scalar_dense.default
        try:
            flops = 0 if in_fake_mode() else self._count(func, args, kwargs or {}, output)
        except Exception:
            # This runs inside the user's operator, which must not fail for it.
            self.unknown.add(f"{func.namespace}::{func.overloadpacket.__name__} on these inputs")
            return output
        if (type(flops) is not int or flops) and any(map(_is_irregular, args)):
            self.unknown.add(f"{func.overloadpacket.__name__} on sparse or nested tensors")
            return output
        if flops and isinstance(args[0], torch.Tensor):
            self._by_dtype[_computed_in(func.overloadpacket.__name__, args[0])] += flops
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
            named = named_arguments(func, args, kwargs)
            mask = named.get("attn_mask", named.get("attn_bias"))
            share = attended_share(mask) if type(mask) is torch.Tensor else 1
            pairs = math.prod(query.shape[:-1]) * round(key.shape[-2] * share)
            return (4 if backward else 2) * pairs * (query.shape[-1] + value.shape[-1])
        if name in ("_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward"):
            # Each row, or for a weight's gradient each step of the sum, belongs to one group.
            first, second = args[0].shape, args[1].shape
            groups = first[0] if len(first) == len(second) == 3 else 1
            return (4 if "backward" in name else 2) * groups * first[-2] * first[-1] * second[-1]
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
        elif _OPAQUE.search(name) or func.namespace not in ("aten", "prim", "profiler", "fsdp"):
            self.unknown.add(f"{func.namespace}::{name}")
        return 0


def _computed_in(operator: str, operand: torch.Tensor) -> str:
    """cuDNN has a switch of its own for TF32, which is on by default."""
    backends: Any = torch.backends
    cudnn = operand.is_cuda and "convolution" in operator
    switch = backends.cudnn.conv if cudnn else backends.cuda.matmul
    tf32 = operand.dtype == torch.float32 and switch.fp32_precision == "tf32"
    return "tf32" if tf32 else str(operand.dtype).removeprefix("torch.")


def _is_irregular(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided)
