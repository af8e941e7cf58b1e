"""Warnings that several kinds of benchmark give, about hardware and about the timed samples."""

import statistics
from collections.abc import Iterator, Sequence

from ..display.text import abridged, joined
from ..results.case import Case
from ..results.records import Ranks, rank_name, shares_device
from ..results.stats import grouped
from ..results.warnings import Notice, warning


def hardware_warnings(case: Case, ranks: Ranks, cores: int) -> Iterator[Notice]:
    """`ranks` ran at the same time, and `cores` are those of rank 0's host."""
    if shares_device(ranks):
        yield warning(
            "shared_device",
            "shared_device: several ranks ran on one GPU. This shows that the job works and what "
            "memory a rank needs, not how fast it is or how it scales.",
        )
    local = [rank for rank in ranks if rank.host == ranks[0].host]
    threads = sum(rank.threads or 1 for rank in local) if case.device == "cpu" else len(local)
    if threads > cores:
        text = f"{threads} threads competed for {cores} cores, so the times include their waiting."
        yield warning("too_few_cores", text, threads=threads, cores=cores)
    yield from throttling(ranks)
    yield from ecc_errors(ranks)


def ecc_errors(ranks: Ranks) -> Iterator[Notice]:
    for rank in (own for own in ranks if own.ecc_corrected or own.ecc_uncorrected):
        text = (
            f"The GPU of rank {rank_name(ranks, rank.rank)} had {rank.ecc_corrected or 0:,} "
            f"corrected and {rank.ecc_uncorrected or 0:,} uncorrected ECC errors while timed."
        )
        yield warning("ecc_errors", text, rank=rank.rank)


def throttling(ranks: Ranks, cap_counts: bool = False, advice: str = "") -> Iterator[Notice]:
    """A busy GPU normally runs at its power cap, so that alone gives no warning by default."""
    reasons = sorted({reason for rank in ranks for reason in rank.throttle_reasons or ()})
    if reasons and (cap_counts or reasons != ["power cap"]):
        worst = max(ranks, key=lambda rank: len({*(rank.throttle_reasons or ())} - {"power cap"}))
        whose = f"The GPU of rank {rank_name(ranks, worst.rank)}" if ranks[1:] else "The GPU"
        text = joined(
            f"{whose} was throttled: {', '.join(worst.throttle_reasons or reasons)}.", advice
        )
        yield warning("throttled", text, reasons=reasons)


def drift(samples_ms: Sequence[float], limit: float, fewest: int) -> Iterator[Notice]:
    """Compares the first third of the samples with the last, if each has `fewest`."""
    if (third := len(samples_ms) // 3) >= fewest:
        early, late = statistics.median(samples_ms[:third]), statistics.median(samples_ms[-third:])
        if abs(late - early) > limit * statistics.median(samples_ms):
            text = (
                f"The time drifted by over {limit:.0%} between the first and the last third of the "
                "samples. Raise warmup, and check for throttling or other load."
            )
            yield warning("drift", text, early_ms=early, late_ms=late)


def rank_warnings(ranks: Ranks) -> Iterator[Notice]:
    """The ranks' own warnings, each once, with the ranks named unless all gave it."""
    given = [(rank.rank, notice) for rank in ranks for notice in rank.notices]
    for text, same in grouped(given, lambda item: item[1].text).items():
        numbers, notice = [rank for rank, _ in same], same[0][1]
        if len(numbers) == len(ranks):
            yield notice
        else:
            names = [rank_name(ranks, n) if at < 8 else "" for at, n in enumerate(numbers)]
            text = f"Rank {abridged(names, 8)}: {text}"
            yield warning(notice.code, text, **notice.fields | {"ranks": numbers})
