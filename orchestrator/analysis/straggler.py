"""Finds the rank that the others wait for."""

from dataclasses import dataclass

import pandas as pd

from ..records.result import MIN_STRAGGLER_STEPS

# The share of a step by which a rank must be behind. Ranks that have a GPU each run alike; ranks
# that share cores or a GPU differ by several percent for no lasting reason.
OWN_DEVICE_THRESHOLD = 0.05
SHARED_THRESHOLD = 0.20


@dataclass(frozen=True)
class Lag:
    """A rank that worked `excess_ms` a step longer than the typical other rank."""

    rank: int
    excess_ms: float
    # False if it all comes from one step, which is an accident and not a slow rank.
    recurring: bool
    longest_ms: float


def find_lag(work_ms: pd.DataFrame, step_ms: float, threshold: float) -> Lag | None:
    """The lag that matters in a job whose mean step is `step_ms`, if any.

    `work_ms` has a row for each step and a column for each rank from 0, without the waits.
    """
    if work_ms.shape[1] < 2 or len(work_ms) < MIN_STRAGGLER_STEPS:
        return None
    means = work_ms.mean()
    without_worst_step = (work_ms.sum() - work_ms.max()) / (len(work_ms) - 1)
    # One long pause of a healthy rank must not hide a rank that is slow throughout.
    candidates = dict.fromkeys((means.argmax(), without_worst_step.argmax()))
    lags = [_lag(work_ms, int(rank), threshold * step_ms) for rank in candidates]
    found = [lag for lag in lags if lag is not None]
    return max(found, key=lambda lag: (lag.recurring, lag.excess_ms), default=None)


def _lag(work_ms: pd.DataFrame, rank: int, bar_ms: float) -> Lag | None:
    # The lower median, so that a slow half of the ranks does not become the standard.
    typical = work_ms.drop(columns=rank).quantile(0.5, axis=1, interpolation="lower")
    excess = work_ms[rank] - typical
    ordered = excess.sort_values()
    # The worst step counts only as much as the second worst, and likewise the best.
    steady = excess.clip(ordered.iloc[1], ordered.iloc[-2])
    behind, ahead = steady.clip(lower=0).sum(), -steady.clip(upper=0).sum()
    recurring = steady.mean() >= bar_ms and behind >= 4 * ahead
    if not recurring and (excess.mean() < bar_ms or ordered.iloc[-1] < behind):
        return None
    return Lag(rank, float(excess.mean()), bool(recurring), float(ordered.iloc[-1]))
