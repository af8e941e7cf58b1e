"""Counts the FLOPs of a model that declares none, by running it once."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from ..records.case import Case
from ..runtime import numerics
from ..runtime.internals import TorchDispatchMode
from ..runtime.loss import as_loss
from ..workloads.base import Flops, Model

BACKWARD_PHASES = ("train", "forward_backward", "backward")
# Operators with matrix products inside, for which there is no formula.
_OPAQUE = re.compile("rnn|lstm|gru|attention|transformer|trilinear|grouped_mm|int_mm")
_NO_ARITHMETIC = ("prim", "profiler", "c10d", "_c10d_functional")


class Counter(TorchDispatchMode):
    """Adds up matrix products, convolutions and attention by the built-in models' convention."""

    def __init__(self) -> None:
        super().__init__()
        self.forward = self.backward = 0
        self.in_backward = False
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
        if name in ("mv", "dot", "addmv"):
            return 2 * args[1 if name == "addmv" else 0].numel()
        if operator in flop_registry:
            return flop_registry[operator](*args, **kwargs, out_val=output)
        if _OPAQUE.search(name) or func.namespace not in ("aten", *_NO_ARITHMETIC):
            self.unknown.add(f"{func.namespace}::{name}")
        return 0


def count_flops(model: Model, case: Case) -> tuple[Flops | None, str | None]:
    """One micro-batch's FLOPs, or why they are unknown. The model is left as it was."""
    counter, batch = Counter(), model.batches[0]
    backward = case.phase in BACKWARD_PHASES
    model.module.train(case.phase != "inference")
    try:
        with _restored(model.module, case), counter, torch.set_grad_enabled(backward):
            with numerics.autocast(case):
                loss = as_loss(model.module(*batch.args, **batch.kwargs))
            counter.in_backward = True
            if backward and loss is not None:
                loss.backward()
    except Exception as error:
        # If the fault is the model's own, the first real step raises it again.
        cause = f"counting them raised {type(error).__name__}"
    else:
        if not counter.unknown:
            return (Flops(counter.forward, counter.backward) if counter.forward else None), None
        cause = f"there is no formula for {', '.join(sorted(counter.unknown))}"
    return None, f"FLOPs and MFU are not given: {cause}."


@contextmanager
def _restored(module: nn.Module, case: Case) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    devices = [torch.cuda.current_device()] if case.device == "cuda" else []
    try:
        with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        module.zero_grad()
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)


def step_flops(flops: Flops | None, case: Case) -> int | None:
    """The FLOPs in the timed part of one rank's step."""
    if flops is None:
        return None
    forward = 0 if case.phase == "backward" else flops.forward
    return (forward + (flops.backward if case.phase in BACKWARD_PHASES else 0)) * case.grad_accum
