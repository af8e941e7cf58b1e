"""The reference's results in higher precision."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..workloads.ops.base import Operator
from .calls import Call, CallFailed
from .operands import HIGHER

# A result this small has too few elements for its own error to show how well it is conditioned.
FEW_ELEMENTS = 16
WOBBLE_TRIES = 3


def find_truths(operator: Operator, reference: Call) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The results, and how far rounding the inputs moves small ones. Empty if that cannot run."""
    function, operands = operator.exact or reference.variant.function, reference.operands
    try:
        if (tensors := operands.higher()) is None:
            return {}, {}
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function)
            for weight in (*function.parameters(), *function.buffers()):
                weight.data = weight.data.to(HIGHER.get(weight.dtype, weight.dtype))
        call = Call(
            reference.name, replace(reference.variant, function=function), operands, reference.phase
        )
        with _full_float32(), torch.compiler.set_stance("force_eager"):
            truths = {name: result.clone() for name, result in call.results(tensors).items()}
            few = [name for name, truth in truths.items() if 0 < truth.numel() < FEW_ELEMENTS]
            wobbles = dict.fromkeys(few if operator.from_user else (), 0.0)
            for seed in range(WOBBLE_TRIES if wobbles else 0):
                moved = call.results(operands.higher(jitter_seed=seed))
                for name in (name for name in few if truths[name].is_floating_point()):
                    change = (moved[name] - truths[name]).abs().nan_to_num(0, 0).max().item()
                    wobbles[name] = max(wobbles[name], change)
        return truths, wobbles
    except (CallFailed, RuntimeError, MemoryError):
        return {}, {}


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
