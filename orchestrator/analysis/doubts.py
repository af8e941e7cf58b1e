"""The warnings of a result: what makes its numbers less trustworthy, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from ..records.case import Case
from ..records.result import RankResult, Summary
from .straggler import Lag
from .summary import shares_device

DRIFT = {"cuda": 0.05, "accelerator": 0.05, "cpu": 0.25}
UNEVEN = 0.15


def doubts(
    case: Case, ranks: Sequence[RankResult], summary: Summary, lag: Lag | None, cores: int
) -> list[str]:
    """`cores` are those of rank 0's host."""
    # The ranks of an emulation run one after the other.
    at_once = [[rank] for rank in ranks] if case.emulation else [list(ranks)]
    return [
        *dict.fromkeys(t for some in at_once for t in about_hardware(case, some, summary, cores)),
        *_about_steps(case, ranks, lag),
        *from_ranks(ranks),
    ]


def about_hardware(
    case: Case, ranks: Sequence[RankResult], summary: Summary, cores: int
) -> Iterator[str]:
    if shares_device(ranks):
        yield (
            "shared_device: several ranks ran on one GPU. This shows that the job works and what "
            "memory a rank needs, not how fast it is or how it scales."
        )
    local = [rank for rank in ranks if rank.host == ranks[0].host]
    threads = sum(rank.threads or 1 for rank in local) if case.device == "cpu" else len(local)
    if threads > cores:
        yield f"{threads} threads competed for {cores} cores, so the times include their waiting."
    if summary.mfu is not None and summary.mfu > 1:
        yield (
            f"MFU is {summary.mfu:.0%}, which is impossible: the peak of {summary.peak_tflops:g} "
            "TFLOP/s or the FLOP count does not fit this run."
        )
    if summary.alloc_retries:
        yield (
            f"The allocator ran out and freed its cache {summary.alloc_retries} times in the timed "
            "steps. A smaller batch may be faster."
        )
    # The power cap is where a busy GPU normally runs, so it is recorded and not warned of.
    reasons = {reason for rank in ranks for reason in rank.throttle_reasons or ()} - {"power cap"}
    if reasons:
        yield f"A GPU was throttled: {', '.join(sorted(reasons))}."


def _about_steps(case: Case, ranks: Sequence[RankResult], lag: Lag | None) -> Iterator[str]:
    times = pd.Series(max((rank.step_ms for rank in ranks), key=sum))
    mean, median = times.mean(), times.median()
    third = len(times) // 3
    if third >= 3:
        early, late = times.head(third).median(), times.tail(third).median()
        if abs(late - early) > DRIFT[case.device] * median:
            yield (
                f"The step time drifted from {early:.4g} ms to {late:.4g} ms. Raise warmup, and "
                "check for throttling or other load."
            )
    if abs(mean - median) > UNEVEN * median:
        yield (
            f"The steps are uneven: mean {mean:.4g} ms, median {median:.4g} ms. Throughput is "
            "from the mean."
        )
    if lag is not None and not lag.recurring:
        yield (
            f"Rank {lag.rank} held the others up by {lag.longest_ms:.4g} ms in one step. Raise "
            "steps to see whether that recurs."
        )
    if case.warmup == 0:
        yield "warmup=0: the timed steps may include one-off costs."


def from_ranks(ranks: Sequence[RankResult]) -> Iterator[str]:
    senders = defaultdict(list)
    for rank in ranks:
        for text in rank.warnings:
            senders[text].append(rank.rank)
    for text, numbers in senders.items():
        some = ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
        yield text if len(numbers) == len(ranks) else f"Rank {some}: {text}"
