"""Which blocks each stage of a pipeline gets, and how long a schedule takes. It needs no torch."""

import itertools
from collections.abc import Sequence

from ..workloads.base import StageCosts


def by_blocks(blocks: int, stages: int) -> list[int]:
    """As evenly as they go. The ends, which have other work too, get the fewest."""
    return by_cost(blocks, stages, StageCosts(entry=0.25, exit=0.5))


def by_cost(blocks: int, stages: int, costs: StageCosts) -> list[int]:
    """The slowest stage is as fast as it can be. Only an end may go without a block."""
    counts = [0, *[1] * (stages - 2), 0]
    for _ in range(blocks - sum(counts)):
        loads = stage_loads(counts, costs)
        counts[loads.index(min(loads))] += 1
    return counts


def stage_loads(counts: Sequence[int], costs: StageCosts) -> list[float]:
    return [counts[0] + costs.entry, *counts[1:-1], counts[-1] + costs.exit]


def busiest_rank(counts: Sequence[int], costs: StageCosts, ranks: int) -> float:
    """Rank r has the stages r, r + `ranks` and so on."""
    loads = stage_loads(counts, costs)
    return max(sum(loads[rank::ranks]) for rank in range(ranks))


def block_ranges(counts: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def schedule_ms(
    busy_ms: Sequence[float], once_ms: Sequence[float], micro_batches: int, filling: float = 1.0
) -> float:
    """A step, from how long each rank is busy in it, and how much of that is not per micro-batch.

    The slowest rank works on every micro-batch. It is idle for `filling` of the time that one of
    them spends on the other ranks.
    """
    each = [(busy - once) / micro_batches for busy, once in zip(busy_ms, once_ms, strict=True)]
    return filling * (sum(each) - max(each)) + micro_batches * max(each) + max(once_ms)
