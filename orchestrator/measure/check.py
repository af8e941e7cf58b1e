"""Holds an executor's loss and gradients against eager's. docs/executors.md gives the rule."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..launch.beacon import Beacon
from ..records.case import Case
from ..runtime.build import build_model
from ..runtime.parallel import parallelise
from ..runtime.phases import Passes, make_step
from ..runtime.tensors import own_part
from ..runtime.world import World
from ..workloads.seeds import derive_seed
from .evidence import Evidence, Sample, checked_steps, named_weights, weight_sizes, witnessed

WOBBLES = 3
# From this limit on, the check says little.
WEAK = 0.5
# A loss may differ by this share of how far eager's has come since the first step.
DRIFT = 0.1
# A gradient that is all but zero, as a key's bias has, is held to this share of the usual one.
SMALLEST = 0.01
RANDOM = (
    "It was not checked against eager, since the model draws random numbers. Set its dropout to 0."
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
class Bench:
    """Where eager runs. `clear` frees what the last model held."""

    world: World
    beacon: Beacon
    clear: Callable[[], object]
    on_built: Callable[[nn.Module], None]


def check(case: Case, got: Evidence, bench: Bench) -> dict[str, Any]:
    """The `check` of the record with the `reason` if it failed, or else a `warning`."""
    world = bench.world
    rounding = ROUNDINGS.get(case.precision) or ROUNDINGS[case.dtype]
    expected, random = _eager(case, bench)
    if any(world.share(random)):
        return {"warning": RANDOM}
    wobbles: list[Evidence] = []
    while True:
        findings = list(compare(got, expected, wobbles, rounding, case.precision == "fp16-mixed"))
        own = max(findings, key=lambda finding: finding.excess, default=None)
        ranked = [(f, rank) for rank, f in enumerate(world.share(own)) if f is not None]
        if not ranked:
            return {"warning": "It was not checked against eager, which gave no finite value."}
        worst, rank = max(ranked, key=lambda pair: pair[0].excess)
        if worst.excess <= 1 or len(wobbles) == WOBBLES:
            break
        wobbles.append(_eager(case, bench, rounding.unit, len(wobbles))[0])
    where = f" on rank {rank}" if world.size > 1 else ""
    figures = {"against": "eager", "tensor": worst.name, "limit": worst.limit}
    figures |= {"error": worst.error if math.isfinite(worst.error) else None}
    weak = (
        f"The check against eager is weak: rounding alone moves {worst.name} so far that an error "
        f"of {worst.limit:.0%} would pass."
    )
    return {
        **({"warning": weak} if worst.excess <= 1 and worst.limit > WEAK else {}),
        "check": figures | {"steps": checked_steps(case)},
        "reason": None
        if worst.excess <= 1
        else f"Against eager{where}, {worst.name} {worst.text}.",
        "rank": rank,
    }


def compare(
    got: Evidence, expected: Evidence, wobbles: Sequence[Evidence], rounding: Rounding, scaled: bool
) -> Iterator[Finding]:
    """With `scaled` gradients, an overflow is the loss scale's and no fault."""
    sizes = sorted(s.size for s in expected.samples.values() if math.isfinite(s.size))
    smallest = SMALLEST * sizes[len(sizes) // 2] if sizes else 0.0
    overflowed = scaled and any(
        not math.isfinite(s.size) for side in (got, expected) for s in side.samples.values()
    )
    for name, want in () if overflowed else expected.samples.items():
        # A fused loss has no logits to return, but every gradient must be there.
        if not math.isfinite(want.size) or (name not in got.samples and name.startswith("output")):
            continue
        size = max(want.size, smallest) or 1.0
        spread = max((_distance(w.samples.get(name), want) for w in wobbles), default=0.0)
        limit = max(
            rounding.tensor, rounding.multiple * spread / size if math.isfinite(spread) else 0
        )
        error = _distance(got.samples.get(name), want) / size
        text = f"is off by {error:.2g} of its norm, and {limit:.2g} is allowed"
        text = text if math.isfinite(error) else "is not finite"
        yield Finding(name, error, limit, text if name in got.samples else "is missing")
    losses = [[loss.item() for loss in side.losses] for side in (got, expected, *wobbles)]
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


def _distance(got: Sample | None, want: Sample) -> float:
    """The root mean square of the difference. A shard may be padded at its end."""
    if got is None:
        return want.size
    count = min(len(got.values), len(want.values))
    sampled = (got.values[:count] - want.values[:count]).square().mean().sqrt().item()
    by_norm = abs(got.norm - want.norm) / math.sqrt(want.elements)
    return max(sampled, by_norm) if math.isfinite(sampled + by_norm) else math.inf


def _eager(case: Case, bench: Bench, unit: float = 0.0, number: int = 0) -> tuple[Evidence, bool]:
    """Also whether it drew random numbers. Every weight is first moved by up to `unit` of it."""
    precision = "bf16-mixed" if case.precision == "fp8" else case.precision
    plain = replace(case, executor="eager", executor_args={}, precision=precision, fp8_recipe=None)
    world = bench.world
    bench.clear()
    model = build_model(plain, world)
    bench.on_built(model.module)
    sizes = weight_sizes(model.module)
    parallel = parallelise(model, plain, world)
    with torch.no_grad():
        for name, weight in named_weights(parallel.module).items() if unit else ():
            own = own_part(weight.data)
            generator = torch.Generator(own.device).manual_seed(derive_seed(number, name))
            noise = torch.empty_like(own, dtype=torch.float32)
            own.copy_(own * noise.uniform_(1 - unit, 1 + unit, generator=generator))
    passes = Passes(parallel, plain)
    step, evidence = witnessed(make_step(passes, world), passes, sizes)
    before, random = _random_state(world.device), False
    for _ in range(checked_steps(case)):
        bench.beacon.tick()
        if step.prepare is not None:
            step.prepare()
        step.run()
        random = _random_state(world.device) != before
        if any(world.share(random)):
            break
    world.synchronize()
    return evidence, random


def _random_state(device: torch.device) -> list[list[int]]:
    states = [torch.get_rng_state()]
    states += (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )
    return [state.tolist() for state in states]
