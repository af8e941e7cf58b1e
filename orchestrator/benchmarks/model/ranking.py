"""The fastest and the leanest among the configurations of one model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...display.text import amount, duration, joined, number
from ...results.metrics import METRICS
from ...results.stats import of_launches
from ..cases import CaseResults, Cases
from ..labels import differences
from ..ranking import Headline, Ranking, families, short_labels

Names = Mapping[CaseResults, str]
# How a model is run, as against what it computes.
CONFIGURATION = (
    "strategy.", "executor.", "precision.", "env.", "world_size", "batch_size", "grad_accum",
    "global_batch_size", "checkpointing", "optimizer_impl", "warmup", "steps", "seed", "network.",
    "checkpoint_every",
)  # fmt: skip


def rank_models(cases: Cases, speed: Callable[[Names], Iterator[Headline]]) -> Iterator[Ranking]:
    fitting = [case for case in cases if not case.over_limit]
    for title, family in families(fitting, CONFIGURATION).items():
        names = dict(zip(family, short_labels(family), strict=True))
        yield Ranking(title, [*speed(names), *_leanest(names)])


def rate_metric(cases: Iterable[CaseResults], pattern: str = "{}_per_s") -> str | None:
    """The throughput that all of them have."""
    names = [pattern.format(unit) for unit in ("tokens", "samples")]
    return next((name for name in names if all(c.summary.value(name) for c in cases)), None)


def unit_of(rate: str) -> str:
    return METRICS[rate].label.removeprefix("FORECAST ").lower()


def fastest(names: Names) -> Iterator[Headline]:
    rate = rate_metric(names)
    speed = {case: case.summary.value(rate) if rate else 1 / case.time for case in names}
    best, *others = sorted(names, key=lambda case: -speed[case])
    step = f"{duration(best.time)} per step"
    value = f"{number(speed[best])} {unit_of(rate)}" if rate else step
    lead = others and _lead(best, others[0], speed[best] / speed[others[0]], names[others[0]])
    remark = joined(rate and f"{step}.", lead)
    yield Headline("Fastest" if others else "Throughput", names[best], value, remark)


def _leanest(names: Names) -> Iterator[Headline]:
    if peaks := {case: case.memory for case in names if case.memory}:
        lean, most = min(peaks, key=peaks.__getitem__), max(peaks.values())
        remark = joined(
            f"Peak {'host' if lean.case.device == 'cpu' else 'GPU'} memory of a rank.",
            most > peaks[lean] and f"The largest needs {amount(most)}.",
        )
        title = "Leanest" if len(names) > 1 else "Memory"
        yield Headline(title, names[lean], amount(peaks[lean]), remark)


def _lead(best: CaseResults, second: CaseResults, factor: float, name: str) -> str:
    lead = f"{factor - 1:.1%} ahead of {name}"
    if min(len(best.times), len(second.times)) < 2 or not all([*best.times, *second.times]):
        lead += ", by one launch"
    elif of_launches(second.times, best.times).half >= math.log(factor):
        lead += ", which is within the noise"
    other = differences(best.settings, second.settings)
    words = {"precision": "precision", "global_batch_size": "global batch"}
    unequal = " and ".join(word for key, word in words.items() if key in other)
    return joined(f"{lead}.", unequal and f"They differ in {unequal}.")
