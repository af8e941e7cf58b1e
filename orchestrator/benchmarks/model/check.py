"""Compares an executor's loss and gradients with eager's. docs/executors.md gives the rule."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from ...executors.registry import executor_of
from ...launch.protocol import Verified
from ...measure.heartbeat import Heartbeat
from ...parallel.mesh import World
from ...parallel.tensor_parallel import own_part
from ...results.case import Case
from ...results.records import Check
from ...results.warnings import warning
from ...workloads.seeds import derive_seed
from .build import build_model
from .parallelise import parallelise
from .phases import Passes, make_step
from .saved_steps import (
    SavedSteps,
    TensorSample,
    checked_steps,
    has_loss,
    named_weights,
    saving_first_steps,
    weight_sizes,
)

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
    on_built: Callable[[nn.Module], None]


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
        if (
            not perturbed
            and (again := worst_of(_eager(case, eager)[0], ()))
            and again[0].excess > 1
        ):
            return _unchecked("unrepeatable", f"two eager runs differ in {again[0].name}")
        perturbed.append(_eager(case, eager, rounding.unit, len(perturbed))[0])
    if found is None:
        return _unchecked("not_finite", "eager gave no finite value")
    (worst, rank), steps = found, checked_steps(case)
    error = worst.error if math.isfinite(worst.error) else None
    result = Check(against="eager", tensor=worst.name, error=error, limit=worst.limit, steps=steps)
    if worst.excess > 1:
        where = f" on rank {rank}" if world.size > 1 else ""
        return Verified(result, f"Against eager{where}, {worst.name} {worst.text}.", rank)
    notices = []
    if worst.limit > WEAK_LIMIT:
        text = (
            f"The check against eager is weak: rounding alone moves {worst.name} so far that an "
            f"error of {worst.limit:.0%} would pass."
        )
        notices.append(warning("weak_check", text, tensor=worst.name, limit=worst.limit))
    if executor_of(case).captures_step and (steps == 1 or not has_loss(case)):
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
    overflowed = scaled and any(
        not math.isfinite(s.size) for side in (got, expected) for s in side.samples.values()
    )
    for name, want in () if overflowed else expected.samples.items():
        # A fused loss has no logits to return, but every gradient must be there.
        fused = name not in got.samples and want.is_output and got.losses
        if fused or not math.isfinite(want.size):
            continue
        size = max(want.size, smallest) or 1.0
        spread = max((_distance(w.samples.get(name), want) for w in perturbed), default=0.0)
        limit = max(
            rounding.tensor, rounding.multiple * spread / size if math.isfinite(spread) else 0
        )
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
        limit = (
            rounding.loss + (DRIFT * abs(true - losses[1][0]) + rounding.multiple * spread) / size
        )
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
    plain = case.replace(executor="eager", executor_args={}, precision=precision, fp8_recipe=None)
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
    step, saved = saving_first_steps(make_step(passes, world), passes, sizes)
    before, drew = _random_state(world.device), False
    for _ in range(checked_steps(case)):
        eager.heartbeat.tick()
        if step.prepare is not None:
            step.prepare()
        step.run()
        drew = _random_state(world.device) != before
        if any(world.share(drew)):
            break
    world.synchronize()
    return saved, drew


def _random_state(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    states += (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )
    legacy: Any = numpy.random.get_state()
    return [*(s.tolist() for s in states), random.getstate(), legacy[1].tolist(), legacy[2]]
