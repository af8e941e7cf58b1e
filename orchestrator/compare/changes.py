"""The change in one metric of one pair of cases, and the verdict on it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..benchmarks.cases import CaseResults
from ..results import stats
from ..results.metrics import METRICS, TIME, Gate
from ..results.records import Result
from ..results.stats import Ratio, grouped
from .matching import Pair
from .policy import Limits

SAME, UNCLEAR = "same", "can't tell"

# Only counts are exact. A GPU's clock ticks every 32 ns, and rounding to that deviates by 10.
LEAST_DEVIATION, TICK_MS = 1e-5, 1e-5
# How far one launch's time is taken to differ from the next, where there is only one to go by.
ASSUMED_GPU_TIME, ASSUMED_CPU_TIME = 0.05, 0.15


@dataclass(frozen=True)
class Change:
    """`ratio` is None if the sides cannot be compared. `remark` says why, or what was compared."""

    metric: str
    base: float | None
    new: float | None
    launches: tuple[int, int]
    ratio: Ratio | None = None
    # What was added to every value, as one was zero. The ratio then only serves the test.
    shift: float = 0.0
    remark: str | None = None
    # It is the time for a sample or a token, to which a floor for a whole step does not apply.
    of_part: bool = False
    verdict: str = UNCLEAR
    p: float | None = None
    # It is undecided, and its estimate is worse than the limits allow.
    suspect: bool = False
    worse: bool = False
    better: bool = False

    @property
    def gate(self) -> Gate:
        gate = METRICS[self.metric].gate
        assert gate is not None
        return gate

    @property
    def factor(self) -> float | None:
        if self.ratio is None or self.base is None or self.new is None:
            return None
        return self.new / self.base if self.base else None if self.new else 1.0

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.ratio is None or self.shift else self.ratio.interval


def measure(pair: Pair, gate: str, in_rounds: bool = False) -> list[Change]:
    """Without verdicts. Compile time has one for each state of the cache that both sides saw."""
    base, new = (_with_a_value(side, gate) for side in pair)
    name = pair.new.metric(gate)
    if (key := METRICS[name].within) is None:
        return [_measured(pair, gate, base, new, in_rounds)] if base or new else []
    one, other = (grouped(side, lambda r: r.summary.value(key)) for side in (base, new))
    noun = key.rpartition("_")[2]
    changes = [
        replace(_measured(pair, gate, one[s], other[s], in_rounds), remark=s and f"{s} {noun}")
        for s in one
        if s in other
    ]
    if changes or not (base and new):
        return changes
    before, after = (next(iter(side)) or "unused" for side in (one, other))
    values = base[0].summary.value(name), new[0].summary.value(name)
    return [Change(name, *values, (1, 1), remark=f"the {noun} was {before} and then {after}")]


def _with_a_value(side: CaseResults, gate: str) -> list[Result]:
    values = ((record, record.summary.value(side.metric(gate))) for record in side.good)
    return [record for record, value in values if value is not None and value >= 0]


def _measured(
    pair: Pair, gate: str, base: Sequence[Result], new: Sequence[Result], in_rounds: bool
) -> Change:
    field, other_field = (side.metric(gate) for side in pair)
    together = _together(base, new, in_rounds)
    if paired := len(together) > 1:
        base, new = ([both[side] for both in together] for side in (0, 1))
    (work, other_work), remark = _work(pair) if gate == TIME.name else ((1, 1), None)
    one = [record.summary.value(field) / work for record in base]
    other = [record.summary.value(other_field) / other_work for record in new]
    shift = 0.0 if all([*one, *other]) else max([*one, *other]) or 1.0
    middle = statistics.fmean if shift else stats.geometric_mean
    before, after = (middle(values) if values else None for values in (one, other))
    counts = len(one), len(other)
    of_part = work != other_work
    change = Change(other_field, before, after, counts, shift=shift, remark=remark, of_part=of_part)
    if not (one and other):
        return replace(change, remark="only one side has this metric")
    if field != other_field:
        return replace(change, remark="one is the host's memory and one the GPU's")
    one, other = ([value + shift for value in values] for values in (one, other))
    assumed = math.hypot(*(_assumed(pair[side], gate) / counts[side] ** 0.5 for side in (0, 1)))
    if counts == (1, 1):
        return replace(change, ratio=stats.of_one_each(one[0], other[0], assumed))
    tick = TICK_MS / (one[0] * work) if gate == TIME.name and not shift else 0.0
    least = max(LEAST_DEVIATION, tick) if assumed else 0.0
    method = stats.of_launches if not paired else stats.of_rounds if in_rounds else stats.of_pairs
    ratio = method(one, other, least)
    if assumed and max(counts) < 3 and ratio.basis != "rounds":
        ratio = stats.with_assumed(ratio, assumed)
    return replace(change, ratio=ratio)


def _work(pair: Pair) -> tuple[tuple[int, int], str | None]:
    """What to divide each side's step by. Steps compare only if they take in as much."""
    cases = [side.case for side in pair]
    samples, other_samples = (case.global_batch_size or 0 for case in cases)
    length, other_length = (case.seq_len or 1 for case in cases)
    tokens = samples * length, other_samples * other_length
    if min(samples, other_samples, length, other_length) < 1 or tokens[0] == tokens[1]:
        return (1, 1), None
    if length == other_length:
        return (samples, other_samples), "for each sample, as the global batch differs"
    return tokens, "for each token, as their number differs"


def judge(change: Change, p: float, limits: Limits) -> Change:
    """`p` is corrected for the number of comparisons."""
    ratio, base, shift, gate = change.ratio, change.base, change.shift, change.gate
    assert ratio is not None and base is not None
    threshold = limits.threshold(gate.name)
    floor = 0.0 if change.of_part else limits.floors[gate.name]
    highest = max(base * (1 + threshold), base + floor)
    lowest = max(0.0, min(base / (1 + threshold), base - floor))
    top, bottom = (
        math.log((edge + shift) / (base + shift)) if edge + shift else -math.inf
        for edge in (highest, lowest)
    )
    beyond = not bottom <= ratio.log <= top
    for_the_worse = (ratio.log > 0) == (METRICS[change.metric].better == "lower")
    if beyond and replace(ratio, p=p).is_significant:
        verdict = gate.verdicts[ratio.log < 0]
        return replace(change, verdict=verdict, p=p, worse=for_the_worse, better=not for_the_worse)
    if bottom <= ratio.log - ratio.half and ratio.log + ratio.half <= top:
        return replace(change, verdict=SAME, p=p)
    return replace(change, p=p, suspect=beyond and for_the_worse)


def _together(
    base: Sequence[Result], new: Sequence[Result], in_rounds: bool
) -> list[tuple[Result, Result]]:
    """The launches that belong together: one round, or variants interleaved in one process."""

    def launch(record: Result) -> tuple[Any, ...] | None:
        if in_rounds:
            return (record.replicate,)
        group = record.group
        return (group["id"], record.replicate, record.started_at) if group else None

    bases = {launch(record): record for record in base}
    pairs = [(bases[key], record) for record in new if (key := launch(record)) and key in bases]
    return [pair for pair in pairs if in_rounds or pair[0].id != pair[1].id]


def _assumed(side: CaseResults, gate: str) -> float:
    """The deviation of a lone launch's value, as a share."""
    if gate != TIME.name:
        return METRICS[side.metric(gate)].noise
    summary = side.good[0].summary
    low, high = summary.step_ms_median_low, summary.step_ms_median_high
    if low is not None and high is not None:
        error = (high - low) / 2 / 1.96
    else:
        error = (summary.step_ms_std or 0) / math.sqrt(max(1, side.case.steps or 1))
    between = ASSUMED_CPU_TIME if side.case.device == "cpu" else ASSUMED_GPU_TIME
    time = summary.value(side.kind.time_metric)
    return math.hypot(between, error / time if time else 0.0)
