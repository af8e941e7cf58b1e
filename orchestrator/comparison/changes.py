"""The change in one figure of one pair of cases, and the verdict on it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..analysis.entries import Entry
from . import ratios
from .matching import Pair
from .policy import Limits
from .ratios import ALPHA, Ratio

Record = Mapping[str, Any]
SAME, UNCLEAR = "same", "can't tell"
# How far one launch is taken to differ from the next, where there is only one to go by.
ASSUMED_GPU_TIME, ASSUMED_CPU_TIME, ASSUMED_RESIDENT, ASSUMED_COMPILE = 0.05, 0.15, 0.05, 0.25


@dataclass(frozen=True)
class Change:
    """`ratio` is None if the sides cannot be compared, and `remark` then says why."""

    metric: str
    base: float | None
    new: float | None
    launches: tuple[int, int]
    ratio: Ratio | None = None
    # What was added to every figure, as one was zero. The ratio then only serves the test.
    shift: float = 0.0
    remark: str | None = None
    verdict: str = UNCLEAR
    p: float | None = None

    @property
    def worse(self) -> bool:
        return self.verdict in ("slower", "larger")

    @property
    def better(self) -> bool:
        return self.verdict in ("faster", "smaller")

    @property
    def factor(self) -> float | None:
        if self.ratio is None or self.base is None or self.new is None:
            return None
        return self.new / self.base if self.base else None if self.new else 1.0

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.ratio is None or self.shift else self.ratio.interval


def measure(pair: Pair, metric: str, in_rounds: bool = False) -> Change | None:
    """Without a verdict. None if neither side has this figure, or only one compiles."""
    fields = [side.field(metric) for side in pair]
    base, new = (
        [r for r in side.good if r["summary"][field] is not None and r["summary"][field] >= 0]
        for side, field in zip(pair, fields, strict=True)
    )
    if not (base or new) or (metric == "compile" and not (base and new)):
        return None
    remark = None if base and new else "only one side has this figure"
    if fields[0] != fields[1]:
        remark = "one is the host's memory and one the GPU's"
    if metric == "compile":
        base, new, remark = _with_the_same_cache(base, new)
    together = _together(base, new, in_rounds)
    if paired := len(together) > 1 and not remark:
        base, new = ([both[side] for both in together] for side in (0, 1))
    one, other = ([r["summary"][f] for r in rs] for rs, f in zip((base, new), fields, strict=True))
    shift = 0.0 if all([*one, *other]) else max([*one, *other]) or 1.0
    middle = statistics.fmean if shift else ratios.geometric_mean
    before, after = (middle(values) if values else None for values in (one, other))
    change = Change(metric, before, after, (len(one), len(other)), shift=shift, remark=remark)
    if remark:
        return change
    one, other = ([value + shift for value in values] for values in (one, other))
    if paired:
        ratio = (ratios.of_rounds if in_rounds else ratios.of_pairs)(one, other)
    elif len(one) + len(other) > 2:
        ratio = ratios.of_launches(one, other)
    else:
        deviations = (_assumed(side, metric) for side in pair)
        ratio = ratios.of_one_each(one[0], other[0], math.hypot(*deviations))
    return replace(change, ratio=ratio)


def judge(change: Change, p: float, limits: Limits) -> Change:
    """`p` is corrected for the number of comparisons."""
    ratio = change.ratio
    assert ratio is not None and change.base is not None
    threshold, floor = limits.threshold(change.metric), limits.floors[change.metric]
    base = change.base
    highest = max(base * (1 + threshold), base + floor)
    lowest = max(0.0, min(base / (1 + threshold), base - floor))
    top, bottom = (
        math.log((edge + change.shift) / (base + change.shift))
        if edge + change.shift
        else -math.inf
        for edge in (highest, lowest)
    )
    real = p <= ALPHA and abs(ratio.log) > ratio.half
    more, less = ("larger", "smaller") if change.metric == "memory" else ("slower", "faster")
    if real and not bottom <= ratio.log <= top:
        verdict = more if ratio.log > 0 else less
    elif bottom <= ratio.log - ratio.half and ratio.log + ratio.half <= top:
        verdict = SAME
    else:
        verdict = UNCLEAR
    return replace(change, verdict=verdict, p=p)


def _with_the_same_cache(
    base: list[Record], new: list[Record]
) -> tuple[list[Record], list[Record], str | None]:
    """A warm cache saves most of a compile, which says nothing about the code."""
    states = [[record["summary"]["compile_cache"] for record in side] for side in (base, new)]
    common = [state for state in states[0] if state in states[1]]
    if not common:
        first = (own[0] or "unused" for own in states)
        return base[:1], new[:1], "the compiler's cache was {} and then {}".format(*first)
    state = max(common, key=lambda state: min(own.count(state) for own in states))
    one, other = (
        [r for r in side if r["summary"]["compile_cache"] == state] for side in (base, new)
    )
    return one, other, None


def _together(
    base: Sequence[Record], new: Sequence[Record], in_rounds: bool
) -> list[tuple[Record, Record]]:
    """The launches that belong together: one round, or variants that took turns in one process."""

    def launch(record: Record) -> tuple[Any, ...] | None:
        if in_rounds:
            return (record["replicate"],)
        group = record["group"]
        return group and (group["id"], record["replicate"], record["started_at"])

    bases = {launch(record): record for record in base}
    pairs = [(bases[key], record) for record in new if (key := launch(record)) and key in bases]
    return [pair for pair in pairs if in_rounds or pair[0]["id"] != pair[1]["id"]]


def _assumed(side: Entry, metric: str) -> float:
    """The deviation of a lone launch's figure, as a share."""
    if metric == "compile":
        return ASSUMED_COMPILE
    if metric == "memory":
        # Any other is the allocator's own count.
        return ASSUMED_RESIDENT if side.field(metric) == "peak_resident_bytes" else 0.0
    summary, time = side.good[0]["summary"], side.good[0]["summary"][side.field(metric)]
    low, high = summary["step_ms_median_low"], summary["step_ms_median_high"]
    if low is not None and high is not None:
        error = (high - low) / 2 / 1.96
    else:
        error = (summary["step_ms_std"] or 0) / math.sqrt(max(1, side.case["steps"] or 1))
    between = ASSUMED_CPU_TIME if side.case["device"] == "cpu" else ASSUMED_GPU_TIME
    return math.hypot(between, error / time if time else 0.0)
