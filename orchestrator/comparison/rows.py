"""All that is found out about each pair of cases."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..analysis.entries import METRICS
from ..analysis.naming import SAMPLING, differences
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
        [change for metric in METRICS if (change := measure(pair, metric, in_rounds))]
        for pair in pairs
    ]
    p = iter(ratios.corrected([c.ratio for own in measured for c in own if c.ratio is not None]))
    rows = []
    for pair, label, own in zip(pairs, labels, measured, strict=True):
        limits = policy.limits_of(pair.new.id, pair.new.settings)
        changes = [c if c.ratio is None else judge(c, next(p), limits) for c in own]
        time = next((change for change in changes if change.metric == "time"), None)
        warnings = list(_warnings(pair, time, intended))
        loss = _changed_loss(pair, limits.threshold("loss"))
        pays = None if time is None else payoff(pair, time)
        rows.append(Row(label, pair, limits, changes, loss, pays, warnings))
    return rows


def _changed_loss(pair: Pair, threshold: float) -> str | None:
    other = differences(pair.base.settings, pair.new.settings)
    if any(key in _TRAINING or (key.startswith("model.") and key != "model.path") for key in other):
        return None
    base, new = ([record["summary"]["final_loss"] for record in side.good] for side in pair)
    if None in base:
        return None
    before = statistics.fmean(base)
    if None in new:
        return f"from {number(before, 6)} to not finite"
    # Where launches disagree among themselves, the two sides must not even overlap.
    gap = max(min(new) - max(base), min(base) - max(new))
    if gap <= threshold * abs(before):
        return None
    return f"from {number(before, 6)} to {number(statistics.fmean(new), 6)}"


def _warnings(pair: Pair, time: Change | None, intended: Sequence[str]) -> Iterator[str]:
    base, new = pair.base.settings, pair.new.settings
    keys = differences(base, new, (*intended, *SAMPLING)) if pair.base.id != pair.new.id else []
    if keys:
        keys.sort(key=lambda key: key not in ("precision", "global_batch_size"))
        told = (f"{k} ({base.get(k, 'null')}, {new.get(k, 'null')})" for k in keys[:_MOST_KEYS])
        yield f"The sides also differ in {', '.join(told)}{' and more' * (len(keys) > _MOST_KEYS)}."
    work = [(side.case["global_batch_size"] or 0) * (side.case["seq_len"] or 1) for side in pair]
    if all(work) and work[0] != work[1] and time is not None and time.factor:
        more = work[1] / work[0]
        yield (
            f"The global batch differs: a step has {number(more, 3)} times the data, and "
            f"throughput is {number(more / time.factor, 3)} times the base's."
        )
    before, after = ([text for r in side.good for text in r["warnings"]] for side in pair)
    for text in dict.fromkeys([*before, *after]):
        yield f"{'New' if text not in before else 'Both' if text in after else 'Base'}: {text}"
