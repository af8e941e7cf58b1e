"""The memory that one call needs and moves, and the guard against shapes that cannot fit."""

import itertools
import math
import resource
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import torch
from torch import Tensor, accelerator

from ... import torch_internals
from ...measure.machine import memory_limits
from ...measure.memory import status_bytes
from ...results.decode import gc_paused
from ...workloads.base import BACKWARD_PHASES
from ...workloads.ops.base import Operator, OpRequest, Unsupported
from ...workloads.ops.specs import FileOpSpec, OpSpec
from ...workloads.usercalls import tensors_in
from .calls import Call, TensorId, outputs_in

# Inputs, their copy, outputs, and both again in higher precision for the check.
INPUTS_TO_NEED = 6
HOST_SHARE = 0.8
SETTLE_S = 0.005
SMALL_ELEMENTS = 2**20


def extra_bytes(call: Call, device: torch.device) -> tuple[int | None, int]:
    """The peak on the GPU and on the host, above what was there. Outputs count; inputs do not."""
    # An earlier call's tensors that are freed in the middle of this one lower its peak. The
    # collector can do that, and so can autograd's thread once it gets the interpreter's lock.
    with gc_paused():
        passes = [_one_pass(call, device) for _ in range(1 if device.type == "cpu" else 2)]
    return max(passes, key=lambda peaks: peaks[0] or 0)


def _one_pass(call: Call, device: torch.device) -> tuple[int | None, int]:
    gpu = device.type != "cpu"
    with call.ready() as run:
        if gpu:
            torch.accelerator.synchronize()
            time.sleep(SETTLE_S if call.phase in BACKWARD_PHASES else 0)
            torch.accelerator.reset_peak_memory_stats(device)
            before = torch.accelerator.memory_allocated(device)
        with torch_internals.host_allocations() as changes:
            result = run()
        on_device = torch.accelerator.max_memory_allocated(device) - before if gpu else None
        del result
    return on_device, max(itertools.accumulate(changes, initial=0))


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        usable = accelerator.get_memory_info(device)[0] + accelerator.memory_reserved(device)
        return usable - accelerator.memory_allocated(device)
    free = psutil.virtual_memory().available
    for limit in memory_limits():
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(HOST_SHARE * free)


def refuse_too_large(spec: OpSpec, request: OpRequest) -> None:
    """Sizes a built-in operator's inputs on the meta device, before anything is allocated."""
    if isinstance(spec, FileOpSpec) or math.prod(request.shape or ()) < SMALL_ELEMENTS:
        return
    try:
        inputs = spec.build(replace(request, device=torch.device("meta"))).inputs
        needed = INPUTS_TO_NEED * sum(tensor.nbytes for tensor in tensors_in(inputs))
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            return
        raise Unsupported("the shape is too large for any device") from None
    if needed > (free := free_bytes(request.device)):
        raise Unsupported(
            f"the shape is too large: with its check it needs about {needed / 2**30:,.1f} GiB, "
            f"and {free / 2**30:,.1f} GiB are free"
        )


def cap_host_memory() -> None:
    """Makes an allocation beyond the free memory fail, where the kernel would kill some process."""
    with suppress(OSError, ValueError):
        if (used := status_bytes("VmData")) is None:
            return
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = used + free_bytes(torch.device("cpu"))
        if soft == resource.RLIM_INFINITY or cap < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def moved_bytes(operator: Operator, reference: Call, results: dict[TensorId, Tensor]) -> int | None:
    """`results` are the reference's last. None where the amount is unknown, or nothing moves."""
    operands, phase = reference.operands, reference.phase
    if not operator.bytes_known:
        return None
    fresh = {name: t for name, t in results.items() if name not in reference.aliases}
    outputs = [name for name in results if name.is_output]
    forward = operator.forward_bytes
    if forward is None and (reference.variant.consumes_inputs or set(outputs) <= fresh.keys()):
        forward = sum(t.nbytes for t in (*operands.inputs, *map(results.__getitem__, outputs)))
    if phase not in BACKWARD_PHASES:
        return forward
    if forward is None or operator.from_user:
        return None
    # A gradient that is a view of the incoming one, as those of add and sum are, costs nothing.
    # Two terms of a sum share one gradient.
    gradients = {t.data_ptr(): _stored(t) for name, t in fresh.items() if name not in outputs}
    written = sum(gradients.values())
    read = sum(t.nbytes for t in operands.cotangents) + _saved_bytes(reference)
    backward = read + written if written else 0
    return (backward + (0 if phase == "backward" else forward)) or None


def _stored(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _saved_bytes(reference: Call) -> int:
    """The inputs and outputs that backward reads again. Intermediates need not exist at all."""
    saved: set[int] = set()

    def note(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    forward = Call(reference.name, reference.variant, reference.operands, "forward")
    with forward.ready() as run, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        tensors = (*reference.operands.inputs, *outputs_in(run()))
    return sum(t.nbytes for t in tensors if t.untyped_storage().data_ptr() in saved)
