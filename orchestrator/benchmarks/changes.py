"""The one judgement of whether two cases differ, for `compare`, tables, the report and search."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..results import stats
from ..results.metrics import ENERGY, GATED, METRICS, MS, TIME, Gate
from ..results.records import Result
from ..results.stats import Ratio, grouped
from .cases import CaseResults

SAME, UNCLEAR = "same", "can't tell"

# Only counts are exact. A GPU's clock ticks every 32 ns, and rounding to that deviates by 10.
LEAST_DEVIATION, TICK_MS = 1e-5, 1e-5
# How far one launch's time is taken to differ from the next, where there is only one to go by.
ASSUMED_GPU_TIME, ASSUMED_CPU_TIME = 0.05, 0.15

_GATES = {gate.name: gate for metric in METRICS.values() if (gate := metric.gate)}
DEFAULT_THRESHOLDS = {name: gate.threshold for name, gate in _GATES.items()} | {"loss": 0.01}
# A launch's value in place of the gate's own metric. The lower, the better.
Cost = Callable[[Result], float]


class Pair(NamedTuple):
    base: CaseResults
    new: CaseResults


@dataclass(frozen=True)
class Limits:
    """For one case. A threshold of None keeps that metric out of the gate."""

    thresholds: Mapping[str, float | None]
    floors: Mapping[str, float]
    quarantine: str | None = None

    def threshold(self, name: str) -> float:
        """A metric that is out of the gate still gets a verdict, by the default."""
        own = self.thresholds[name]
        return DEFAULT_THRESHOLDS[name] if own is None else own


DEFAULT_LIMITS = Limits(
    {**DEFAULT_THRESHOLDS, **{name: None for name, gate in _GATES.items() if not gate.fails}},
    {name: gate.floor for name, gate in _GATES.items()},
)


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
    # It is undecided, and its estimate, or even its whole interval, is worse than the limits allow.
    suspect: bool = False
    wholly_beyond: bool = False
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


def judge_all(
    pairs: Sequence[Pair], limits: Sequence[Limits] | None = None, in_rounds: bool = False
) -> list[dict[str, Change]]:
    """For each pair, the verdict under each gate's name, corrected for all these comparisons."""
    measured = [[c for gate in GATED for c in measure(pair, gate, in_rounds)] for pair in pairs]
    return with_verdicts(measured, limits)


def with_verdicts(
    measured: Sequence[Sequence[Change]], limits: Sequence[Limits] | None = None
) -> list[dict[str, Change]]:
    """As `judge_all`, for changes that the caller has measured."""
    p = iter(stats.corrected([c.ratio for own in measured for c in own if c.ratio is not None]))
    found = []
    for own, allowed in zip(measured, limits or [DEFAULT_LIMITS] * len(measured), strict=True):
        verdicts = (c if c.ratio is None else _judge(c, next(p), allowed) for c in own)
        by_gate = grouped(verdicts, lambda change: change.gate.name)
        found.append({name: max(same, key=_weight) for name, same in by_gate.items()})
    return found


def _weight(change: Change) -> tuple[bool, bool, int]:
    """Of several compile times, the one to show: bad news, or else the best founded."""
    return change.worse, change.suspect, min(change.launches)


def measure(
    pair: Pair, gate: str, in_rounds: bool = False, cost: Cost | None = None
) -> list[Change]:
    """Without verdicts. Compile time has one for each state of the cache that both sides saw."""
    base, new = pair.base.with_a_value.get(gate, []), pair.new.with_a_value.get(gate, [])
    if not (base or new):
        return []
    name = pair.new.metric(gate)
    if cost or (key := METRICS[name].within) is None:
        return [_measured(pair, gate, base, new, in_rounds, cost)]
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


def _measured(
    pair: Pair,
    gate: str,
    base: Sequence[Result],
    new: Sequence[Result],
    in_rounds: bool,
    cost: Cost | None = None,
) -> Change:
    field, other_field = (side.metric(gate) for side in pair)
    per_step = gate in (TIME.name, ENERGY.name) and not cost
    together = _together(base, new, in_rounds) if new[1:] else []
    if paired := len(together) > 1:
        base, new = ([both[side] for both in together] for side in (0, 1))
    (work, other_work), remark = work_of(pair) if per_step else ((1, 1), None)
    one, other = (
        [cost(record) if cost else record.summary.value(name) / each for record in side]
        for side, name, each in ((base, field, work), (new, other_field, other_work))
    )
    shift = 0.0 if all([*one, *other]) else max([*one, *other]) or 1.0
    middle = statistics.fmean if shift else stats.geometric_mean
    before, after = (middle(values) if values else None for values in (one, other))
    counts = len(one), len(other)
    of_part = work != other_work
    change = partial(Change, other_field, before, after, counts, shift=shift, of_part=of_part)
    if not (one and other):
        return change(remark="only one side has this metric")
    if field != other_field:
        return change(remark="one is the host's memory and one the GPU's")
    one, other = ([value + shift for value in values] for values in (one, other))
    assumed = math.hypot(*(_assumed(pair[side], gate) / counts[side] ** 0.5 for side in (0, 1)))
    if counts == (1, 1):
        return change(stats.of_one_each(one[0], other[0], assumed), remark=remark)
    tick = TICK_MS / base[0].summary.value(field) if gate == TIME.name and not shift else 0.0
    least = max(LEAST_DEVIATION, tick) if assumed else 0.0
    method = stats.of_launches if not paired else stats.of_rounds if in_rounds else stats.of_pairs
    ratio = method(one, other, least)
    if assumed and max(counts) < 3 and ratio.basis != "rounds":
        ratio = stats.with_assumed(ratio, assumed)
    return change(ratio, remark=remark)


def work_of(pair: Pair) -> tuple[tuple[float, float], str | None]:
    """What to divide each side's step by. Steps compare only if they take in as much."""
    cases = [side.case for side in pair]
    if pair.base.id != pair.new.id and not all(case.global_batch_size for case in cases):
        return _counted_work(pair)
    samples, other_samples = (case.global_batch_size or 0 for case in cases)
    length, other_length = (case.seq_len or 1 for case in cases)
    tokens = samples * length, other_samples * other_length
    if min(samples, other_samples, length, other_length) < 1 or tokens[0] == tokens[1]:
        return (1, 1), None
    if length == other_length:
        return (samples, other_samples), "for each sample, as the global batch differs"
    return tokens, "for each token, as their number differs"


def _counted_work(pair: Pair) -> tuple[tuple[float, float], str | None]:
    """For a script, or a model that sizes its own batches."""
    for unit in ("sample", "token"):
        rates = ((side.summary.value(f"{unit}s_per_s") or 0, side.time) for side in pair)
        one, other = (float(f"{rate * ms / 1e3:.4g}") for rate, ms in rates)
        if one and other and one != other:
            return (one, other), f"for each {unit}, as their number differs"
        if one and other:
            break
    return (1, 1), None


def _judge(change: Change, p: float, limits: Limits) -> Change:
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
    outside = ratio.log - ratio.half > top or ratio.log + ratio.half < bottom
    suspect = beyond and for_the_worse
    # One launch on each side has no interval, only an assumed noise.
    wholly_beyond = suspect and outside and change.interval is not None
    return replace(change, p=p, suspect=suspect, wholly_beyond=wholly_beyond)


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
    between = ASSUMED_CPU_TIME if side.case.device == "cpu" else ASSUMED_GPU_TIME
    if gate != TIME.name:
        metric = METRICS[side.metric(gate)]
        return max(metric.noise, between) if metric.unit is MS else metric.noise
    summary = side.good[0].summary
    low, high = summary.step_ms_median_low, summary.step_ms_median_high
    if low is not None and high is not None:
        error = (high - low) / 2 / 1.96
    else:
        error = (summary.step_ms_std or 0) / math.sqrt(max(1, side.case.steps or 1))
    time = summary.value(side.kind.time_metric)
    return math.hypot(between, error / time if time else 0.0)
