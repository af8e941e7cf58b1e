"""All that is found out about each pair of cases."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..analysis.entries import METRICS
from ..analysis.naming import SAMPLING, differences, grouped, unset
from ..analysis.replicates import warnings_of
from ..analysis.steprows import between
from ..analysis.units import number
from . import ratios
from .changes import Change, judge, measure
from .matching import Pair
from .payoff import payoff
from .policy import Limits, Policy

# Losses compare only after the same updates on the same data.
_TRAINING = (
    "model", "phase", "warmup", "steps", "seed", "global_batch_size", "seq_len", "lr", "optimizer",
    "grad_clip",
)  # fmt: skip
_MOST_KEYS = 6


@dataclass(frozen=True)
class Row:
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
        return [*own, *([] if why is None else ["quarantined" + f": {why}" * bool(why)])]

    def name_of(self, change: Change) -> str:
        """An emulation's time is not that of a step."""
        return (
            "compute"
            if (change.metric, self.pair.new.kind) == ("time", "emulation")
            else change.metric
        )

    def gates(self, metric: str) -> bool:
        return self.limits.quarantine is None and self.limits.thresholds[metric] is not None

    @property
    def regressed(self) -> bool:
        return any(change.worse and self.gates(change.metric) for change in self.changes)


def judged(
    pairs: Sequence[Pair],
    labels: Sequence[str],
    policy: Policy,
    in_rounds: bool,
    intended: Sequence[str],
) -> list[Row]:
    """`intended` are the settings that the sides are known to differ in."""
    measured = [
        [change for metric in METRICS for change in measure(pair, metric, in_rounds)]
        for pair in pairs
    ]
    p = iter(ratios.corrected([c.ratio for own in measured for c in own if c.ratio is not None]))
    rows = []
    for pair, label, own in zip(pairs, labels, measured, strict=True):
        limits = policy.limits_of(pair.new.id, pair.new.settings)
        verdicts = (c if c.ratio is None else judge(c, next(p), limits) for c in own)
        changes = [
            max(same, key=_weight) for same in grouped(verdicts, lambda c: c.metric).values()
        ]
        time = next((change for change in changes if change.metric == "time"), None)
        warnings = list(_warnings(pair, intended))
        if "changed_loss" in policy.fail_on and _has_a_loss(pair) and (other := _unlike(pair)):
            warnings.append(f"Its loss is not checked, as {other[0]} differs.")
        loss = _changed_loss(pair, limits.threshold("loss"))
        pays = None if time is None else payoff(pair, time)
        rows.append(Row(label, pair, limits, changes, loss, pays, warnings))
    return rows


def _weight(change: Change) -> tuple[bool, bool, int]:
    """Of several compile times, the one to show: bad news, or else the best founded."""
    return change.worse, change.suspect, min(change.launches)


def _has_a_loss(pair: Pair) -> bool:
    return any(record["summary"]["final_loss"] is not None for record in pair.base.good)


def _unlike(pair: Pair) -> list[str]:
    """The settings that give the two sides different losses anyway."""
    other = differences(pair.base.settings, pair.new.settings, ["model.path"])
    return [key for key in other if key in _TRAINING or key.startswith("model.")]


def _changed_loss(pair: Pair, threshold: float) -> str | None:
    if not _has_a_loss(pair) or "phase" in (unlike := _unlike(pair)):
        return None
    base, new = ([record["summary"]["final_loss"] for record in side.good] for side in pair)
    lost = new.count(None) / len(new) > base.count(None) / len(base)
    base, new = ([loss for loss in side if loss is not None] for side in (base, new))
    before = statistics.fmean(base)
    if lost:
        return f"from {number(before, 6)} to not finite"
    # Where launches disagree among themselves, the two sides must not even overlap.
    if unlike or max(min(new) - max(base), min(base) - max(new)) <= threshold * abs(before):
        return None
    return f"from {number(before, 6)} to {number(statistics.fmean(new), 6)}"


def _warnings(pair: Pair, intended: Sequence[str]) -> Iterator[str]:
    base, new = pair.base.settings, pair.new.settings
    keys = differences(base, new, (*intended, *SAMPLING)) if pair.base.id != pair.new.id else []
    if keys:
        keys.sort(key=lambda key: key not in ("precision", "global_batch_size"))
        told = (f"{k} ({base.get(k, unset(k))}, {new.get(k, unset(k))})" for k in keys[:_MOST_KEYS])
        yield f"The sides also differ in {', '.join(told)}{' and more' * (len(keys) > _MOST_KEYS)}."
    if pair.new.kind == "emulation":
        one, other = (between(side.summary, "step_ms") for side in pair)
        yield f"Compute leaves out communication. FORECAST step: base {one} ms, new {other} ms."
    before, after = (
        [
            *warnings_of(side.good),
            *(f"A launch ended as {r['status']}: {r['reason']}" for r in side.failed),
        ]
        for side in pair
    )
    for text in dict.fromkeys([*before, *after]):
        yield f"{'New' if text not in before else 'Both' if text in after else 'Base'}: {text}"
