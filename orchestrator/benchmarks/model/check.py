"""Compares an executor's loss and gradients with eager's. docs/executors.md gives the rule."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...executors.registry import executor_of
from ...launch.protocol import Verified
from ...measure.heartbeat import Heartbeat
from ...measure.loop import Step, on_host
from ...measure.reset import OnBuilt
from ...parallel.dtensors import own_part
from ...parallel.mesh import World
from ...results.case import Case
from ...results.records import Check
from ...results.warnings import warning
from ...settings.training import WITHOUT_GRADIENTS, model_spec_of
from ...workloads.base import derive_seed
from .build import build_model, floating_tensors
from .feed import Feed
from .parallelise import Parallel, parallelise
from .phases import Passes, StepPart, make_step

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
    return model_spec_of(case).has_loss and not case.emulation and case.phase != "generate"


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
                _keep(saved, name, tensor, tensor.numel() // SAMPLE_ELEMENTS, output=True)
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

    if case.phase in ("forward", *WITHOUT_GRADIENTS):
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
def _keep(saved: SavedSteps, name: str, tensor: Tensor, stride: int, output: bool = False) -> None:
    tensor = own_part(tensor)
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    if len(flat):
        # An odd stride visits every column of a matrix whose width is a power of two.
        values = flat[:: stride | 1].to("cpu", torch.float64, copy=True)
        dtype = torch.promote_types(flat.dtype, torch.float32)
        norm = torch.linalg.vector_norm(flat, dtype=dtype).item()
        saved.samples[name] = TensorSample(values, norm, len(flat), output)


# Eager runs with perturbed weights, which show how far rounding alone moves a result.
TRIES = 3
# From this limit on, the check says little.
WEAK_LIMIT = 0.5
# A loss may differ by this share of how far eager's has come since the first step.
DRIFT = 0.1
# A gradient that is all but zero, as a key's bias has, is held to this share of the usual one.
SMALLEST = 0.01
NO_REPLAY = warning(
    "replay_unchecked",
    "Only the step before the capture was checked against eager. A replay is checked by its loss "
    "in a warm-up step, which this case lacks.",
)


@dataclass(frozen=True)
class Rounding:
    """The errors that are always allowed, and the relative size of one rounding.

    An error may also be `multiple` times the change that such rounding causes in eager.
    """

    tensor: float
    loss: float
    unit: float
    multiple: float = 4.0


ROUNDINGS = {
    "float32": Rounding(1e-3, 1e-4, 2**-20),
    "tf32": Rounding(1e-2, 1e-3, 2**-11),
    "float16": Rounding(1e-2, 2e-3, 2**-11),
    "bfloat16": Rounding(5e-2, 1e-2, 2**-8),
    "fp8": Rounding(0.25, 1e-2, 2**-4, multiple=1.5),
}


@dataclass(frozen=True)
class Finding:
    """`error` and `limit` are relative."""

    name: str
    error: float
    limit: float
    text: str

    @property
    def excess(self) -> float:
        return self.error / self.limit


@dataclass(frozen=True)
class EagerRunner:
    """Where eager runs. `clear` frees what the last model held."""

    world: World
    heartbeat: Heartbeat
    clear: Callable[[], object]
    on_built: OnBuilt


def check(case: Case, got: SavedSteps, eager: EagerRunner) -> Verified:
    world, rounding = eager.world, ROUNDINGS.get(case.precision) or ROUNDINGS[case.dtype]
    expected, drew = _eager(case, eager)
    if any(world.share(drew)):
        return _unchecked("random", "the model draws random numbers. Set its dropout to 0")

    def worst_of(run: SavedSteps, others: Sequence[SavedSteps]) -> tuple[Finding, int] | None:
        findings = compare(run, expected, others, rounding, case.precision == "fp16-mixed")
        own = max(findings, key=lambda finding: finding.excess, default=None)
        ranked = [(found, rank) for rank, found in enumerate(world.share(own)) if found]
        return max(ranked, key=lambda pair: pair[0].excess, default=None)

    perturbed: list[SavedSteps] = []
    while (found := worst_of(got, perturbed)) and found[0].excess > 1 and len(perturbed) < TRIES:
        again = None if perturbed else worst_of(_eager(case, eager)[0], ())
        if again and again[0].excess > 1:
            return _unchecked("unrepeatable", f"two eager runs differ in {again[0].name}")
        perturbed.append(_eager(case, eager, rounding.unit, len(perturbed))[0])
    if found is None:
        return _unchecked("not_finite", "eager gave no finite value")
    (worst, rank), steps = found, checked_steps(case)
    error = worst.error if math.isfinite(worst.error) else None
    result = Check(against="eager", tensor=worst.name, error=error, limit=worst.limit, steps=steps)
    if worst.excess > 1:
        where = f" on rank {rank}" if world.size > 1 else ""
        return Verified(result, f"Compared with eager{where}, {worst.name} {worst.text}.", rank)
    notices = []
    if worst.limit > WEAK_LIMIT:
        text = (
            f"The check against eager is weak: rounding alone moves {worst.name} so far that an "
            f"error of {worst.limit:.0%} would pass."
        )
        notices.append(warning("weak_check", text, tensor=worst.name, limit=worst.limit))
    replayed = (case.new_tokens or 0) > 2 or (steps > 1 and has_loss(case))
    if executor_of(case).captures_step and not replayed:
        notices.append(NO_REPLAY)
    return Verified(result, notices=notices)


def _unchecked(cause: str, why: str) -> Verified:
    text = f"The executor was not checked against eager, since {why}."
    return Verified(notices=[warning("unchecked", text, cause=cause)])


def compare(
    got: SavedSteps,
    expected: SavedSteps,
    perturbed: Sequence[SavedSteps],
    rounding: Rounding,
    scaled: bool,
) -> Iterator[Finding]:
    """With `scaled` gradients, an overflow is the loss scale's and no error."""
    sizes = sorted(s.size for s in expected.samples.values() if math.isfinite(s.size))
    smallest = SMALLEST * sizes[len(sizes) // 2] if sizes else 0.0
    samples = (*got.samples.values(), *expected.samples.values())
    overflowed = scaled and not all(math.isfinite(sample.size) for sample in samples)
    for name, want in () if overflowed else expected.samples.items():
        # A fused loss has no logits to return, but every gradient must be there.
        fused = name not in got.samples and want.is_output and got.losses
        if fused or not math.isfinite(want.size):
            continue
        size = max(want.size, smallest) or 1.0
        spread = max((_distance(w.samples.get(name), want) for w in perturbed), default=0.0)
        limit = max(rounding.tensor, rounding.multiple * spread / size if spread < math.inf else 0)
        error = _distance(got.samples.get(name), want) / size
        text = f"is off by {error:.2g} of its norm, and {limit:.2g} is allowed"
        text = text if math.isfinite(error) else "is not finite"
        yield Finding(name, error, limit, text if name in got.samples else "is missing")
    losses = [[loss.item() for loss in side.losses] for side in (got, expected, *perturbed)]
    spread = 0.0
    for step, (own, true, *others) in enumerate(zip(*losses, strict=False), start=1):
        if not math.isfinite(true) or (overflowed and step > 1):
            break
        spread = max([spread, *(abs(other - true) for other in others if math.isfinite(other))])
        size = max(abs(true), abs(losses[1][0])) or 1.0
        slack = DRIFT * abs(true - losses[1][0]) + rounding.multiple * spread
        limit = rounding.loss + slack / size
        error = abs(own - true) / size if math.isfinite(own) else math.inf
        yield Finding(f"the loss of step {step}", error, limit, f"is {own:.6g}, not {true:.6g}")


def _distance(got: TensorSample | None, want: TensorSample) -> float:
    """The root mean square of the difference. A shard may be padded at its end."""
    if got is None:
        return want.size
    count = min(len(got.values), len(want.values))
    sampled = (got.values[:count] - want.values[:count]).square().mean().sqrt().item()
    by_norm = abs(got.norm - want.norm) / math.sqrt(want.elements)
    return max(sampled, by_norm) if math.isfinite(sampled + by_norm) else math.inf


def _eager(
    case: Case, eager: EagerRunner, unit: float = 0.0, number: int = 0
) -> tuple[SavedSteps, bool]:
    """Also whether it drew random numbers. Every weight is first moved by up to `unit` of it."""
    precision = "bf16-mixed" if case.precision == "fp8" else case.precision
    plain = case.replace(executor="eager", executor_args={}, precision=precision)
    plain = plain.replace(fp8_recipe=None, fp8_all_gather=None)
    world = eager.world
    eager.clear()
    model = build_model(plain, world)
    eager.on_built(model.module)
    sizes = weight_sizes(model.module)
    parallel = parallelise(model, plain, world)
    with torch.no_grad():
        for name, weight in named_weights(parallel).items() if unit else ():
            own = own_part(weight.data)
            generator = torch.Generator(own.device).manual_seed(derive_seed(number, name))
            noise = torch.empty_like(own, dtype=torch.float32)
            own.copy_(own * noise.uniform_(1 - unit, 1 + unit, generator=generator))
    passes = Passes(parallel, plain)
    feed = Feed(model, passes)
    step, saved = saving_first_steps(feed.around(make_step(passes, world)), passes, sizes)
    before, drew = _random_state(world.device), False
    for _ in range(checked_steps(case)):
        eager.heartbeat.tick()
        step()
        drew = _random_state(world.device) != before
        if any(world.share(drew)):
            break
    feed.close()
    world.synchronize()
    return saved, drew


def _random_state(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    legacy: Any = numpy.random.get_state()
    return [*(s.tolist() for s in states), random.getstate(), legacy[1].tolist(), legacy[2]]
