"""Finds the rank that the others wait for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median_low

import pandas as pd

from ...parallel.strategies import layout_of
from ...results.case import Case
from ...results.metrics import Summary
from ...results.records import RankResult, Ranks, shares_device
from ...results.stats import grouped
from ...results.warnings import Notice, warning
from .table import MIN_STRAGGLER_STEPS

# The embedding and the head may cost this many times their estimate before their rank is blamed.
ESTIMATE_MARGIN = 2.0
UNEVEN, BUSY, STEADY = 0.15, 0.95, 0.10


@dataclass(frozen=True)
class Lag:
    """A rank that worked `excess_ms` a step longer than the typical other rank."""

    rank: int
    excess_ms: float
    # False if it all comes from one step, which is an accident and not a slow rank.
    recurring: bool
    longest_ms: float
    least_ms: float = 0.0


def bar_ms(step_ms: float, own_devices: bool) -> float:
    """How far behind a rank must be to matter.

    Ranks that have a GPU each run alike. Ranks that share cores or a GPU differ by several percent,
    or by a scheduler's time slice, for no lasting reason.
    """
    return max(0.05 * step_ms, 0.1) if own_devices else max(0.20 * step_ms, 1.0)


def lag_of(case: Case, ranks: Ranks, step_ms: float) -> Lag | None:
    """From the timed steps if their waits are known, else from steps without communication."""
    bar = bar_ms(step_ms, own_devices := case.device == "cuda" and not shares_device(ranks))
    if all(rank.wait_ms is not None for rank in ranks):
        work_ms = _frame(ranks, "step_ms") - _frame(ranks, "wait_ms")
    elif all(rank.own_ms is not None for rank in ranks):
        work_ms = _frame(ranks, "own_ms")
    else:
        return None
    steady_ms = max(STEADY * work_ms.mean().quantile(0.5, interpolation="lower"), bar / 4, 1.0)
    work_ms = _as_of_one_stage(case, ranks, work_ms)
    lag = find_lag(work_ms, bar)
    if own_devices or (lag and lag.recurring):
        return lag
    # Noise does not make a rank late in every step.
    steady = find_lag(work_ms, steady_ms)
    return steady if steady and steady.least_ms >= steady_ms else lag


def _frame(ranks: Ranks, series: str) -> pd.DataFrame:
    return pd.DataFrame({rank.rank: getattr(rank, series) for rank in ranks})


def _as_of_one_stage(case: Case, ranks: Ranks, work_ms: pd.DataFrame) -> pd.DataFrame:
    """Each rank's time beyond what its pipeline stage should take."""
    layout = layout_of(case)
    for own in (
        grouped(ranks, lambda rank: layout.stage(rank.rank)).values()
        if ranks[0].stage_blocks
        else ()
    ):
        numbers = [rank.rank for rank in own]
        usual_ms = work_ms[numbers].mean().quantile(0.5, interpolation="lower")
        work_ms[numbers] -= usual_ms if len(own) > 1 else min(usual_ms, _allowed_ms(own[0], ranks))
    return work_ms


def _allowed_ms(rank: RankResult, ranks: Ranks) -> float:
    """For a rank with a stage to itself: by the other stages' time for a block."""
    if rank.block_ms and (usual := [r.block_ms for r in ranks if r is not rank and r.block_ms]):
        return fmean(rank.own_ms or ()) * median_low(usual) / rank.block_ms
    others = ((own, sum(own.stage_blocks or [0])) for own in ranks if own is not rank)
    block_ms = [fmean(own.own_ms or ()) / blocks for own, blocks in others if blocks]
    blocks = sum(rank.stage_blocks or ()) + ESTIMATE_MARGIN * (rank.stage_extra_blocks or 0)
    return blocks * median_low(block_ms) if block_ms else math.inf


def cause_of(lag: Lag, ranks: Ranks) -> str:
    """Input or the host, if the rank is later than the others there by half of its lag."""

    def later(value: Callable[[RankResult], float | None]) -> bool:
        own, others = value(ranks[lag.rank]), (value(r) or 0 for r in ranks if r.rank != lag.rank)
        return own is not None and own - median_low(others) > lag.excess_ms / 2

    if later(lambda rank: fmean(rank.data_wait_ms) if rank.data_wait_ms else None):
        return "input"
    # A slow GPU also holds up its host, once the queue is full.
    idle = (ranks[lag.rank].gpu_busy_share or 0) < BUSY
    return "host" if idle and later(lambda rank: rank.launch_ms) else "compute"


def imbalances(case: Case, ranks: Ranks, summary: Summary) -> Iterator[Notice]:
    """What makes ranks wait although none of them is slow."""
    if (load := summary.expert_rank_load or 1) > 1 + UNEVEN:
        text = (
            f"One rank's experts get {load:.2f} times the mean number of tokens, and the others "
            "wait for it. That is the routing, and not a slow GPU."
        )
        yield warning("uneven_experts", text, load=load)
    layout, healthy = layout_of(case), [r for r in ranks if r.rank != summary.straggler_rank]
    by_stage = grouped([r for r in healthy if r.own_ms], lambda rank: layout.stage(rank.rank))
    times = {
        stage: median_low(fmean(r.own_ms or ()) for r in own) for stage, own in by_stage.items()
    }
    if len(times) > 1 and (slowest := max(times, key=times.__getitem__)) is not None:
        factor = times[slowest] / fmean(ms for stage, ms in times.items() if stage != slowest)
        if factor > 1 + UNEVEN:
            text = (
                f"Pipeline stage {slowest} takes {factor:.2f} times as long as the others. That is "
                "its work, as far as can be told, and not a slow GPU. See strategy.balance."
            )
            yield warning("uneven_stage", text, stage=slowest, factor=factor)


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
    return Lag(
        rank, float(excess.mean()), bool(recurring), float(ordered.iloc[-1]), float(ordered.iloc[0])
    )
