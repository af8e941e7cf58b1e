"""Which of several comparable cases is the best, and which cannot be told apart from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .cases import CaseResults, Cases
from .changes import SAME, Change, Cost, Pair, judge_all, measure, with_verdicts

# Forecasts that lie closer together than this share are not told apart.
FORECAST_MARGIN = 0.1


@dataclass(frozen=True)
class Standing:
    """`order` has the best estimate first. `tied` are those of the rest that it does not beat."""

    order: Cases
    tied: Cases
    # For each of the rest, the verdict on the step from the leader to it. A forecast has none.
    changes: Mapping[CaseResults, Change]

    @property
    def leader(self) -> CaseResults:
        return self.order[0]

    @property
    def is_dead_heat(self) -> bool:
        """The tied ones are known to be the same, so that more launches would not help."""
        return all(
            case in self.changes and self.changes[case].verdict == SAME for case in self.tied
        )


def standing(cases: Cases, gate: str, cost: Cost | None = None) -> Standing | None:
    """By the verdicts of `compare` with the leader as its baseline. None if none has the metric."""
    known = [case for case in cases if case.summary.value(case.metric(gate)) is not None]
    if not known:
        return None

    def estimate(case: CaseResults) -> float:
        (change, *_) = measure(Pair(known[0], case), gate, cost=cost)
        return math.inf if change.factor is None else change.factor

    leader, *rest = sorted(known, key=estimate)
    pairs = [Pair(leader, case) for case in rest]
    if cost is None:
        verdicts = judge_all(pairs)
    else:
        verdicts = with_verdicts([measure(pair, gate, cost=cost) for pair in pairs])
    changes = {case: own[gate] for case, own in zip(rest, verdicts, strict=True)}
    return Standing([leader, *rest], [case for case in rest if not changes[case].worse], changes)


def forecast_standing(
    costs: Mapping[CaseResults, Sequence[float]], eligible: Cases | None = None
) -> Standing:
    """Each cost is one estimate, or the ends of a range. Forecasts that overlap are tied.

    Only one of `eligible` can lead, if they are given.
    """
    spread = math.sqrt(1 + FORECAST_MARGIN)
    bands = {
        case: (min(own), max(own)) if own[1:] else (own[0] / spread, own[0] * spread)
        for case, own in costs.items()
    }
    rest = sorted(costs, key=lambda case: sum(costs[case]) / len(costs[case]))
    rest.remove(leader := next(case for case in rest if eligible is None or case in eligible))
    return Standing([leader, *rest], [c for c in rest if bands[c][0] <= bands[leader][1]], {})
