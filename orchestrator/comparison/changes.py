"""The change in one figure of one pair of cases, and the verdict on it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..analysis.entries import Entry
from ..analysis.naming import grouped
from . import ratios
from .matching import Pair
from .policy import Limits
from .ratios import ALPHA, Ratio

Record = Mapping[str, Any]
SAME, UNCLEAR = "same", "can't tell"
# How far one launch is taken to differ from the next, where there is only one to go by.
ASSUMED_GPU_TIME, ASSUMED_CPU_TIME, ASSUMED_RESIDENT, ASSUMED_COMPILE = 0.05, 0.15, 0.05, 0.25

# Only counts are exact. A GPU's clock ticks every 32 ns, and rounding to that deviates by 10.
LEAST_DEVIATION, TICK_MS = 1e-5, 1e-5


@dataclass(frozen=True)
class Change:
    """`ratio` is None if the sides cannot be compared. `remark` says why, or what was compared."""

    metric: str
    base: float | None
    new: float | None
    launches: tuple[int, int]
    ratio: Ratio | None = None
    # What was added to every figure, as one was zero. The ratio then only serves the test.
    shift: float = 0.0
    remark: str | None = None
    # It is the time for a sample or a token, to which a floor for a whole step does not apply.
    of_part: bool = False
    verdict: str = UNCLEAR
    p: float | None = None
    # It is undecided, and its estimate is worse than the limits allow.
    suspect: bool = False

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


def measure(pair: Pair, metric: str, in_rounds: bool = False) -> list[Change]:
    """Without verdicts. Compile time has one for each state of the cache that both sides saw."""
    base, new = ([r for r in side.good if _value(r, side, metric) is not None] for side in pair)
    if metric != "compile":
        return [_measured(pair, metric, base, new, in_rounds)] if base or new else []
    # A warm cache saves most of a compile, which says nothing about the code.
    one, other = (grouped(side, lambda r: r["summary"]["compile_cache"]) for side in (base, new))
    changes = [
        replace(_measured(pair, metric, one[state], other[state], in_rounds), remark=remark)
        for state in one
        if state in other
        for remark in [state and f"{state} cache"]
    ]
    if changes or not (base and new):
        return changes
    states = (next(iter(side)) or "unused" for side in (one, other))
    seconds = (side[0]["summary"]["compile_s"] for side in (base, new))
    remark = "the compiler's cache was {} and then {}".format(*states)
    return [Change(metric, next(seconds), next(seconds), (1, 1), remark=remark)]


def _value(record: Record, side: Entry, metric: str) -> float | None:
    value = record["summary"][side.field(metric)]
    return None if value is None or value < 0 else value


def _measured(
    pair: Pair, metric: str, base: Sequence[Record], new: Sequence[Record], in_rounds: bool
) -> Change:
    field, other_field = (side.field(metric) for side in pair)
    together = _together(base, new, in_rounds)
    if paired := len(together) > 1:
        base, new = ([both[side] for both in together] for side in (0, 1))
    (work, other_work), remark = _work(pair) if metric == "time" else ((1, 1), None)
    one = [record["summary"][field] / work for record in base]
    other = [record["summary"][other_field] / other_work for record in new]
    shift = 0.0 if all([*one, *other]) else max([*one, *other]) or 1.0
    middle = statistics.fmean if shift else ratios.geometric_mean
    before, after = (middle(values) if values else None for values in (one, other))
    counts = len(one), len(other)
    of_part = work != other_work
    change = Change(metric, before, after, counts, shift=shift, remark=remark, of_part=of_part)
    if not (one and other):
        return replace(change, remark="only one side has this figure")
    if field != other_field:
        return replace(change, remark="one is the host's memory and one the GPU's")
    one, other = ([value + shift for value in values] for values in (one, other))
    assumed = math.hypot(
        *(_assumed(side, metric) / n**0.5 for side, n in zip(pair, counts, strict=True))
    )
    if counts == (1, 1):
        return replace(change, ratio=ratios.of_one_each(one[0], other[0], assumed))
    tick = TICK_MS / (one[0] * work) if metric == "time" and not shift else 0.0
    least = max(LEAST_DEVIATION, tick) if assumed else 0.0
    method = (
        ratios.of_launches if not paired else ratios.of_rounds if in_rounds else ratios.of_pairs
    )
    ratio = method(one, other, least)
    if assumed and max(counts) < 3 and ratio.basis != "rounds":
        ratio = ratios.with_assumed(ratio, assumed)
    return replace(change, ratio=ratio)


def _work(pair: Pair) -> tuple[tuple[int, int], str | None]:
    """What to divide each side's step by. Steps compare only if they take in as much."""
    cases = [side.case for side in pair]
    rows, other_rows = (case["global_batch_size"] or 0 for case in cases)
    length, other_length = (case["seq_len"] or 1 for case in cases)
    if (
        min(rows, other_rows, length, other_length) < 1
        or rows * length == other_rows * other_length
    ):
        return (1, 1), None
    if length == other_length:
        return (rows, other_rows), "for each sample, as the global batch differs"
    return (rows * length, other_rows * other_length), "for each token, as their number differs"


def judge(change: Change, p: float, limits: Limits) -> Change:
    """`p` is corrected for the number of comparisons."""
    ratio, base, shift = change.ratio, change.base, change.shift
    assert ratio is not None and base is not None
    threshold = limits.threshold(change.metric)
    floor = 0.0 if change.of_part else limits.floors[change.metric]
    highest = max(base * (1 + threshold), base + floor)
    lowest = max(0.0, min(base / (1 + threshold), base - floor))
    top, bottom = (
        math.log((edge + shift) / (base + shift)) if edge + shift else -math.inf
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
    return replace(change, verdict=verdict, p=p, suspect=verdict == UNCLEAR and ratio.log > top)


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
