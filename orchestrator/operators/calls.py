"""One variant in one phase: what is timed, and what comes untimed before it."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..workloads.base import BACKWARD_PHASES
from ..workloads.ops.base import Managed, Unsupported, Variant
from .operands import Operands, is_inexact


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
    return (
        [t for item in value for t in outputs_in(item)] if isinstance(value, list | tuple) else []
    )


class Call:
    def __init__(self, name: str, variant: Variant, operands: Operands, phase: str) -> None:
        self.name, self.operands, self.phase = name, operands, phase
        self.variant = variant if isinstance(variant, Managed) else Managed(**vars(variant))
        if phase in BACKWARD_PHASES and not self.variant.differentiable:
            raise Unsupported("it has no backward")
        function = variant.function
        weights = function.parameters() if isinstance(function, nn.Module) else ()
        # Names of the last results that were views of the operands.
        self.aliases: set[str] = set()
        self._weights = [weight for weight in weights if weight.requires_grad]

    @property
    def needs_preparing(self) -> bool:
        return self.variant.consumes_inputs or self.phase == "backward"

    @contextmanager
    def ready(self, tensors: Sequence[Tensor] | None = None) -> Iterator[Callable[[], Any]]:
        """Prepares one call, and yields its timed part. `tensors` stand in for the live operands."""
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
        leaves = [*(tensors[index] for index in self.operands.differentiable), *self._weights]
        cotangents = tensors[self.operands.count :]

        def backward(result: Any) -> tuple[Any, Sequence[Tensor | None]]:
            outputs = [output for output in outputs_in(result) if is_inexact(output)]
            if len(outputs) != len(cotangents):
                return result, ()
            pairs = [
                pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad
            ]
            if not pairs or any(output.shape != cotangent.shape for output, cotangent in pairs):
                return result, ()
            roots, seeds = zip(*pairs, strict=True)
            return result, torch.autograd.grad(roots, leaves, seeds, allow_unused=True)

        # A fresh forward each time: retain_graph fails on compiled graphs, which free their buffers.
        return (
            partial(backward, forward())
            if self.phase == "backward"
            else lambda: backward(forward())
        )

    def results(self, tensors: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        """One call's outputs and gradients by name, when the device has finished them."""
        if self.variant.reset is not None:
            self.variant.reset()
        with self.ready(tensors) as run:
            value = run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            result, gradients = value if self.phase in BACKWARD_PHASES else (value, ())
            outputs = outputs_in(result)
            if not outputs and self.variant.consumes_inputs:
                outputs = list(tensors or self.operands.live)[: self.operands.count]
            named = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
            owners = [f"input {index}" for index in self.operands.differentiable]
            owners += [f"weight {index}" for index in range(len(self._weights))]
            for owner, gradient in zip(owners, gradients, strict=False):
                if gradient is not None:
                    named[f"the gradient of {owner}"] = gradient
            # What lives in an input's memory would be lost when the inputs are restored.
            shared = {tensor.untyped_storage().data_ptr() for tensor in self.operands.live}
            self.aliases = {
                name for name, t in named.items() if t.untyped_storage().data_ptr() in shared
            }
            return {name: t.clone() if name in self.aliases else t for name, t in named.items()}
