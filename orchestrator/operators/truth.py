"""The reference's results in higher precision."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.internals import TorchDispatchMode
from ..workloads.ops.base import Operator
from .calls import Call, CallFailed
from .operands import HIGHER, higher_dtype

# A result this small has too few elements for its own error to show how well it is conditioned.
FEW_ELEMENTS = 16
WOBBLE_TRIES = 3


def find_truths(operator: Operator, reference: Call) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The results, and how far rounding the inputs moves small ones. Empty if that cannot run."""
    function, operands = operator.exact or reference.variant.function, reference.operands
    wide = operator.compute_dtype and HIGHER[operator.compute_dtype]
    try:
        if (tensors := operands.higher(dtype=wide)) is None:
            return {}, {}
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            for weight in (*function.parameters(), *function.buffers()):
                weight.data = weight.data.to(higher_dtype(weight, wide))
        variant = replace(reference.variant, function=function)
        variant = replace(variant, context=partial(_CastsTo, wide)) if wide else variant
        call = Call(reference.name, variant, operands, reference.phase)
        with _full_float32(), torch.compiler.set_stance("force_eager"):
            truths = {name: result.clone() for name, result in call.results(tensors).items()}
            few = [name for name, truth in truths.items() if 0 < truth.numel() < FEW_ELEMENTS]
            wobbles = dict.fromkeys(few if operator.from_user else (), 0.0)
            for seed in range(WOBBLE_TRIES if wobbles else 0):
                moved = call.results(operands.higher(seed, wide, operator.compute_dtype))
                for name in (name for name in few if truths[name].is_floating_point()):
                    change = (moved[name] - truths[name]).abs().nan_to_num(0, 0).max().item()
                    wobbles[name] = max(wobbles[name], change)
        return truths, wobbles
    except (CallFailed, RuntimeError, MemoryError):
        return {}, {}


class _CastsTo(TorchDispatchMode):
    """Puts one dtype in the place of every floating one that is asked for, also by autocast."""

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs = kwargs | {"dtype": self._dtype}
        return func(*args, **kwargs)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def _full_float32() -> Iterator[None]:
    switches = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    allowed = [switch for switch in switches if switch.fp32_precision == "tf32"]
    for switch in allowed:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch in allowed:
            switch.fp32_precision = "tf32"
