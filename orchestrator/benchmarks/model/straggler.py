"""Finds the rank that the others wait for."""

from dataclasses import dataclass

import pandas as pd

from .table import MIN_STRAGGLER_STEPS


@dataclass(frozen=True)
class Lag:
    """A rank that worked `excess_ms` a step longer than the typical other rank."""

    rank: int
    excess_ms: float
    # False if it all comes from one step, which is an accident and not a slow rank.
    recurring: bool
    longest_ms: float


def bar_ms(step_ms: float, own_devices: bool) -> float:
    """How far behind a rank must be to matter.

    Ranks that have a GPU each run alike. Ranks that share cores or a GPU differ by several percent,
    or by a scheduler's time slice, for no lasting reason.
    """
    return max(0.05 * step_ms, 0.1) if own_devices else max(0.20 * step_ms, 1.0)


def find_lag(work_ms: pd.DataFrame, bar_ms: float) -> Lag | None:
    """The lag that reaches `bar_ms` a step, if there is one.

    `work_ms` has a row for each step and a column for each rank from 0, without the waits.
    """
    if work_ms.shape[1] < 2 or len(work_ms) < MIN_STRAGGLER_STEPS:
        return None
    means = work_ms.mean()
    without_worst_step = (work_ms.sum() - work_ms.max()) / (len(work_ms) - 1)
    # One long pause of a healthy rank must not hide a rank that is slow throughout.
    candidates = dict.fromkeys((means.argmax(), without_worst_step.argmax()))
    lags = [_lag(work_ms, int(rank), bar_ms) for rank in candidates]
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
    if excess.mean() < bar_ms or (not recurring and ordered.iloc[-1] < behind):
        return None
    return Lag(rank, float(excess.mean()), bool(recurring), float(ordered.iloc[-1]))
