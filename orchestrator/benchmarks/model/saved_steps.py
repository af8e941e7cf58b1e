"""Keeps enough of a case's first steps to compare them with another run's."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...measure.loop import Step, on_host
from ...parallel.tensor_parallel import own_part
from ...results.case import Case
from ...settings.training import model_spec_of
from .build import floating_tensors
from .parallelise import Parallel
from .phases import Passes, StepPart

SAMPLE_ELEMENTS = 16_384
MOST_STEPS = 11
# What wrappers put into the names of parameters.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_model")


@dataclass(frozen=True)
class TensorSample:
    """Evenly spaced elements of a tensor, and the norm of all its `elements`."""

    values: Tensor
    norm: float
    elements: int
    is_output: bool = False

    @property
    def size(self) -> float:
        return self.norm / math.sqrt(self.elements)


@dataclass
class SavedSteps:
    """The loss of each step, and from the first one its gradients, or else its outputs."""

    losses: list[Tensor] = field(default_factory=list)
    samples: dict[str, TensorSample] = field(default_factory=dict)


def checked_steps(case: Case) -> int:
    """The first step and some of the warm-up, so that the timed steps stay as they are."""
    return min(1 + (case.warmup or 0), MOST_STEPS if case.phase == "train" else 2)


def has_loss(case: Case) -> bool:
    return model_spec_of(case).has_loss and not case.emulation


def weight_sizes(module: nn.Module) -> dict[str, int]:
    """Before the model is divided, so that every kind of shard is sampled at the same places."""
    return {name: parameter.numel() for name, parameter in module.named_parameters()}


def named_weights(parallel: Parallel) -> dict[str, nn.Parameter]:
    """Those that run, under the names that the plain model has for them."""
    names = {id(weight): name for name, weight in parallel.plain.named_parameters()}
    outer = parallel.module
    own = outer.module if isinstance(outer, DistributedDataParallel) else outer
    return {
        ".".join(p for p in names.get(id(weight), name).split(".") if p not in _WRAPPERS): weight
        for name, weight in own.named_parameters()
    }


def saving_first_steps(
    step: Step, passes: Passes, sizes: Mapping[str, int]
) -> tuple[Step, SavedSteps]:
    saved, case, to_loss = SavedSteps(), passes.case, passes.to_loss
    left = [checked_steps(case)]

    def keep_gradients(part: StepPart) -> None:
        if part == "gradients" and not saved.samples:
            inputs = {f"input {n}": leaf for n, leaf in enumerate(passes.inputs_with_gradients)}
            for name, leaf in {**named_weights(passes.parallel), **inputs}.items():
                if leaf.grad is not None:
                    stride = sizes.get(name, leaf.numel()) // case.world_size // SAMPLE_ELEMENTS
                    _keep(saved, f"the gradient of {name}", leaf.grad, stride)

    def keep_outputs(output: Any) -> Tensor | None:
        passes.to_loss = to_loss
        for number, tensor in enumerate(floating_tensors(output)):
            name = f"output {number} of shape {list(tensor.shape)}"
            if tensor.ndim:
                _keep(saved, name, tensor, tensor.numel() // SAMPLE_ELEMENTS, is_output=True)
        return to_loss(output)

    def run() -> Tensor | None:
        loss = step.run()
        if left[0]:
            left[0] -= 1
            if keep_gradients in passes.observers:
                passes.observers.remove(keep_gradients)
            if loss is not None and has_loss(case):
                saved.losses.append(on_host(loss))
        return loss

    if case.phase in ("forward", "inference"):
        passes.to_loss = keep_outputs
    else:
        passes.observers.append(keep_gradients)
    return replace(step, run=run), saved


@contextmanager
def _unlogged() -> Iterator[None]:
    """FlagGems' log says which of its kernels the model ran, and ours are not the model's."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.DEBUG))
    yield
    logging.disable(before)


@torch.no_grad()
@_unlogged()
def _keep(
    saved: SavedSteps, name: str, tensor: Tensor, stride: int, is_output: bool = False
) -> None:
    tensor = own_part(tensor)
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if len(flat):
        # An odd stride visits every column of a matrix whose width is a power of two.
        values = flat[:: stride | 1].to("cpu", torch.float64, copy=True)
        dtype = torch.promote_types(flat.dtype, torch.float32)
        norm = torch.linalg.vector_norm(flat, dtype=dtype).item()
        saved.samples[name] = TensorSample(values, norm, len(flat), is_output)
