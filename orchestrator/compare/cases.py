"""All that is found out about each pair of cases."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..benchmarks.causes import why_larger, why_slower
from ..benchmarks.changes import Change, Limits, Pair, judge_all
from ..benchmarks.labels import SAMPLING, differences
from ..display.text import abridged, duration, joined, number, plural
from ..results.metrics import MEMORY, TIME
from ..results.stats import grouped
from ..results.warnings import merge_launches
from .policy import Policy

# Losses compare only after the same updates on the same data.
_TRAINING = (
    "model", "phase", "warmup", "steps", "seed", "global_batch_size", "seq_len", "lr", "optimizer",
    "grad_clip",
)  # fmt: skip
_MOST_KEYS = 6


class CaseName(NamedTuple):
    """`name` is for people. `label` has only what tells the cases apart, and is for scripts."""

    name: str
    label: str


@dataclass(frozen=True)
class ComparedCase:
    name: str
    label: str
    pair: Pair
    limits: Limits
    changes: Sequence[Change]
    # How the final loss has changed, if it has.
    loss: str | None
    payoff: str | None
    warnings: Sequence[str]

    @property
    def marks(self) -> list[str]:
        own = dict.fromkeys((*self.pair.base.marks, *self.pair.new.marks))
        why = self.limits.quarantine
        return [*own, *([] if why is None else [joined("quarantined", why, by=": ")])]

    def name_of(self, change: Change) -> str:
        """An emulation's time is not that of a step."""
        return self.pair.new.kind.time_name if change.gate == TIME else change.gate.name

    def gates(self, name: str) -> bool:
        return self.limits.quarantine is None and self.limits.thresholds[name] is not None

    @property
    def regressed(self) -> bool:
        return any(change.worse and self.gates(change.gate.name) for change in self.changes)

    @property
    def suspects(self) -> list[Change]:
        """The gated changes that are undecided, and look like a regression."""
        return [
            change for change in self.changes if change.suspect and self.gates(change.gate.name)
        ]

    def why(self, change: Change) -> str | None:
        """The cause of a change in time or memory that has a verdict."""
        explain = {TIME.name: why_slower, MEMORY.name: why_larger}.get(change.gate.name)
        if explain is None or not (change.worse or change.better):
            return None
        found = explain(*(reversed(self.pair) if change.worse else self.pair))
        return found and f"{'New against base' if change.worse else 'Base against new'}: {found}"


def judged(
    pairs: Sequence[Pair],
    names: list[CaseName],
    policy: Policy,
    in_rounds: bool,
    intended: list[str],
) -> list[ComparedCase]:
    """`intended` are the settings that the sides are known to differ in."""
    allowed = [policy.limits_of(pair.new.id, pair.new.settings) for pair in pairs]
    verdicts, rows = judge_all(pairs, allowed, in_rounds), []
    for pair, name, limits, changes in zip(pairs, names, allowed, verdicts, strict=True):
        time = changes.get(TIME.name)
        warnings = list(_warnings(pair, intended))
        if "changed_loss" in policy.fail_on and _has_a_loss(pair) and (other := _unlike(pair)):
            warnings.append(f"Its loss is not checked, as {other[0]} differs.")
        loss = _changed_loss(pair, limits.threshold("loss"))
        pays = None if time is None else payoff(pair, time)
        rows.append(ComparedCase(*name, pair, limits, [*changes.values()], loss, pays, warnings))
    return rows


def _has_a_loss(pair: Pair) -> bool:
    return any(record.summary.final_loss is not None for record in pair.base.good)


def _unlike(pair: Pair) -> list[str]:
    """The settings that give the two sides different losses anyway."""
    other = differences(pair.base.settings, pair.new.settings, ["model.path"])
    return [key for key in other if key in _TRAINING or key.startswith("model.")]


def _changed_loss(pair: Pair, threshold: float) -> str | None:
    if not _has_a_loss(pair) or "phase" in (unlike := _unlike(pair)):
        return None
    sides = [[record.summary.final_loss for record in side.good] for side in pair]
    lost = sides[1].count(None) / len(sides[1]) > sides[0].count(None) / len(sides[0])
    base, new = ([loss for loss in side if loss is not None] for side in sides)
    before = statistics.fmean(base)
    if lost:
        return f"from {number(before, 6)} to not finite"
    # Where launches disagree among themselves, the two sides must not even overlap.
    if unlike or max(min(new) - max(base), min(base) - max(new)) <= threshold * abs(before):
        return None
    return f"from {number(before, 6)} to {number(statistics.fmean(new), 6)}"


def _warnings(pair: Pair, intended: Sequence[str]) -> Iterator[str]:
    base, new = pair.base.shown, pair.new.shown
    keys = (
        differences(base, new, (*intended, *SAMPLING, "network.id"))
        if pair.base.id != pair.new.id
        else []
    )
    if keys:
        keys.sort(key=lambda key: key not in ("precision", "global_batch_size"))
        both = [f"{key} ({pair.base.value_of(key)}, {pair.new.value_of(key)})" for key in keys]
        yield f"The sides also differ in {abridged(both, _MOST_KEYS)}."
    if pair.base.id == pair.new.id:
        sizes = [{record.summary.parameters for record in side.good} - {None} for side in pair]
        if all(sizes) and sizes[0] != sizes[1]:
            one, other = (side.summary.text("parameters") for side in pair)
            yield f"The same settings built another model: {one} parameters, then {other}."
    if pair.new.case.emulation:
        end = "" if all(side.summary.forecast_step_ms for side in pair) else "_low"
        one, other = (side.summary.text(f"forecast_step_ms{end}") for side in pair)
        forecast = any(side.summary.forecast_step_ms_low for side in pair)
        rest = f"FORECAST step: base {one}, new {other}." if forecast else "There is no forecast."
        yield f"Compute leaves out communication. {rest}"
    before, after = (
        merge_launches(own.good) + [f"A launch ended as {r.status}: {r.reason}" for r in own.failed]
        for own in pair
    )
    for text in dict.fromkeys([*before, *after]):
        yield f"{'New' if text not in before else 'Both' if text in after else 'Base'}: {text}"


_COMPILER = ("executor", "variant", *SAMPLING)


def payoff(pair: Pair, time: Change) -> str | None:
    """A sentence, if one side compiles and the other is the same case run eagerly.

    Another executor has a start-up of its own, and another precision a gain of its own.
    """
    compiling = [any(r.summary.compile_s for r in side.good) for side in pair]
    if compiling.count(True) != 1 or time.factor is None:
        return None
    plain = pair[compiling[0]]
    eager = plain.case.executor == "eager" and plain.case.variant in (None, "eager")
    alike = not differences(pair.base.settings, pair.new.settings, _COMPILER)
    if not (eager and alike and pair.base.device == pair.new.device):
        return None
    assert time.base is not None and time.new is not None
    forward, unit = compiling[1], pair.new.step_name
    saved_ms = time.base - time.new if forward else time.new - time.base
    clear = time.better or time.worse
    if saved_ms <= 0:
        return f"Compiling never pays: a {unit} {'takes' if clear else 'seems to take'} longer."
    timed = [r.summary for r in pair[forward].good if r.summary.compile_s]
    costs = []
    for cache, summaries in grouped(timed, lambda summary: summary.compile_cache).items():
        seconds = statistics.fmean(summary.compile_s or 0 for summary in summaries)
        steps = math.ceil(round(seconds * 1e3 / saved_ms, 6))
        state = f", {cache} cache" if cache else ""
        costs.append(f"{plural(steps, unit)} ({number(seconds, 3)} s{state})")
    doubt = "" if clear else ", if that gain is real,"
    saving = f"{duration(saved_ms)} per {unit}"
    return f"Compiling saves {saving} and{doubt} pays after {' or '.join(costs)}."
