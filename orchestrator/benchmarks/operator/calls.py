"""One variant in one phase: what is timed, and what comes untimed before it."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ...display.text import joined
from ...workloads.base import BACKWARD_PHASES
from ...workloads.ops.base import Managed, Unsupported, Variant
from .operands import Operands, is_inexact


class TensorId(NamedTuple):
    """One of the tensors that a call is checked by."""

    role: Literal["output", "input", "weight"]
    number: int | None
    gradient: bool = False

    @property
    def is_output(self) -> bool:
        return self.role == "output"

    def __str__(self) -> str:
        return joined(self.gradient and "the gradient of", f"{self.role} {self.number}")


class CallFailed(Exception):
    """A variant raised the exception that is this one's cause."""

    def __init__(self, call: "Call") -> None:
        super().__init__(call.name)
        self.call = call


def outputs_in(value: Any) -> list[Tensor]:
    """Everything in a result that can be compared, as tensors."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, numbers.Number | numpy.ndarray | numpy.generic):
        return [torch.as_tensor(value)]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    items = value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in outputs_in(item)]


class Call:
    def __init__(self, name: str, variant: Variant, operands: Operands, phase: str) -> None:
        self.name, self.operands, self.phase = name, operands, phase
        self.variant = variant if isinstance(variant, Managed) else Managed(**vars(variant))
        if phase in BACKWARD_PHASES and not self.variant.differentiable:
            raise Unsupported("it has no backward")
        # Names of the last results that were views of the operands.
        self.aliases: set[TensorId] = set()
        # Found by the first checked call. Backward computes their gradients too.
        self.weights: list[Tensor] | None = None

    @property
    def needs_preparing(self) -> bool:
        return self.variant.consumes_inputs or self.phase == "backward"

    @contextmanager
    def ready(self, tensors: Sequence[Tensor] | None = None) -> Iterator[Callable[[], Any]]:
        """Prepares one call, and yields its timed part. `tensors` replace the live operands."""
        consumes = tensors is None and self.variant.consumes_inputs
        tensors = self.operands.live if tensors is None else tensors
        try:
            with torch.set_grad_enabled(self.phase != "inference"):
                inputs = self._inputs(tensors[: self.operands.count])
                with self.variant.context():
                    yield self._timed_part(inputs, tensors)
            if consumes:
                # Work on another stream could otherwise overwrite what is being restored.
                if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
                    torch.cuda.synchronize()
                self.operands.restore()
        except Exception as error:
            raise CallFailed(self) from error

    def _inputs(self, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.variant.consumes_inputs:
            return leaves
        # Autograd lets nobody write to a leaf. Backward through a copy launches nothing.
        return [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]

    def _timed_part(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Callable[[], Any]:
        batch = self.operands.batch(inputs)
        forward = partial(self.variant.function, *batch.args, **batch.kwargs)
        if self.phase not in BACKWARD_PHASES:
            return forward
        leaves = [tensors[index] for index in self.operands.differentiable] + (self.weights or [])
        cotangents = tensors[self.operands.count :]

        def backward(result: Any) -> tuple[Any, Sequence[Tensor | None]]:
            outputs = [output for output in outputs_in(result) if is_inexact(output)]
            if len(outputs) != len(cotangents):
                return result, ()
            pairs = [own for own in zip(outputs, cotangents, strict=True) if own[0].requires_grad]
            if not pairs or any(output.shape != cotangent.shape for output, cotangent in pairs):
                return result, ()
            roots, seeds = zip(*pairs, strict=True)
            return result, torch.autograd.grad(roots, leaves, seeds, allow_unused=True)

        # A fresh forward each time: retain_graph fails on compiled graphs, which reuse buffers.
        if self.phase == "backward":
            return partial(backward, forward())
        return lambda: backward(forward())

    def results(self, tensors: Sequence[Tensor] | None = None) -> dict[TensorId, Tensor]:
        """One call's outputs and gradients by name, when the device has finished them."""
        operands, backward = self.operands, self.phase in BACKWARD_PHASES
        if self.weights is None and backward and operands.from_user:
            self._find_weights(tensors)
        if self.variant.reset is not None:
            self.variant.reset()
        with self.ready(tensors) as run:
            value = run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            result, gradients = value if backward else (value, ())
            named = {TensorId("output", i): output for i, output in enumerate(outputs_in(result))}
            if operands.effects is None:
                writes = operands.from_user and self.variant.consumes_inputs
                operands.effects = operands.written() if writes else []
            named |= {TensorId("input", i): (tensors or operands.live)[i] for i in operands.effects}
            matches = match_weights(self.weights or (), operands.weights or ())
            owners = [TensorId("input", index, True) for index in operands.differentiable]
            owners += [TensorId("weight", index, True) for index in matches]
            for owner, gradient in zip(owners, gradients, strict=False):
                if gradient is not None:
                    named[owner] = gradient
            named = {name: tensor.detach().to_dense() for name, tensor in named.items()}
            # What lives in an input's memory would be lost when the inputs are restored.
            shared = set(map(_address, operands.live))
            self.aliases = {name for name, tensor in named.items() if _address(tensor) in shared}
            return {name: t.clone() if name in self.aliases else t for name, t in named.items()}

    def _find_weights(self, tensors: Sequence[Tensor] | None) -> None:
        if tensors is not None and self.variant.consumes_inputs:
            # Nobody restores these, and the call that counts is still to come.
            tensors = [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
        with Call(self.name, self.variant, self.operands, "forward").ready(tensors) as run:
            self.weights = find_weights(outputs_in(run()), tensors or self.operands.live)
        if self.operands.weights is None:
            self.operands.weights = self.weights


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def find_weights(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The leaves that `outputs` depend on and that are no inputs, in a module or in a closure."""
    known, weights = set(map(id, inputs)), []
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
        if hasattr(node, "variable") and id(node.variable) not in known:
            weights.append(node.variable)
    return weights


def match_weights(own: Sequence[Tensor], reference: Sequence[Tensor]) -> list[int | None]:
    """For each of `own`, the reference's weight that is the same tensor or has the same values."""
    places = {id(weight): index for index, weight in enumerate(reference)}
    matches = [places.get(id(weight)) for weight in own]
    for position, weight in enumerate(own):
        free = (index for index in range(len(reference)) if index not in matches)
        equal = (i for i in free if torch.equal(weight.to(reference[i]), reference[i]))
        if matches[position] is None:
            matches[position] = next(equal, None)
    return matches


class Snapshot:
    """Of those `functions` that are modules, running statistics included."""

    def __init__(self, functions: Iterable[Any]) -> None:
        together = nn.ModuleList(own for own in functions if isinstance(own, nn.Module))
        self._weights = [(weight, weight.detach().clone()) for weight in together.parameters()]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in together.buffers()]

    def weights_changed(self) -> bool:
        return not all(torch.equal(weight, saved) for weight, saved in self._weights)

    def restore(self) -> None:
        for tensor, saved in (*self._weights, *self._buffers):
            tensor.data.copy_(saved)
