"""The fewest bytes that a phase must move through the device's memory."""

import torch
from torch import Tensor

from ..workloads.base import BACKWARD_PHASES
from ..workloads.ops.base import Operator
from .calls import Call, outputs_in


def moved_bytes(operator: Operator, reference: Call, results: dict[str, Tensor]) -> int | None:
    """`results` are the reference's last. None where the figure is unknown, or nothing moves."""
    operands, phase = reference.operands, reference.phase
    if not operator.bytes_known:
        return None
    fresh = {name: t for name, t in results.items() if name not in reference.aliases}
    outputs = [name for name in results if name.startswith("output")]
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
