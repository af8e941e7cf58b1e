"""The windows of a burn-in, and what they show. Nothing here grows with their number."""

from collections.abc import Callable, Iterator
from statistics import median

from .case import Record
from .warnings import Notice, warning

# The windows that set the standard, and how many in a row must miss it, by which share.
FIRST, LASTING, SLOWER, SLOWER_ON_CPU = 3, 2, 0.05, 0.25
# A step has stalled if it takes this many times the window's median, and so much longer.
STALL, STALL_MS = 3.0, 100.0


class RankWindow(Record, frozen=True, kw_only=True):
    """`work_ms` is the median step without its waits, where those are known."""

    host: str
    mean_ms: float
    median_ms: float
    longest_ms: float
    work_ms: float | None
    probe_ms: float
    changed: bool
    power_w: float | None = None
    temperature_c: int | None = None
    min_sm_clock_mhz: int | None = None
    throttle_reasons: list[str] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None


class BurnInWindow(Record, frozen=True, kw_only=True):
    start_s: float
    end_s: float
    steps: int
    ranks: list[RankWindow]

    @property
    def step_ms(self) -> float:
        return max(rank.median_ms for rank in self.ranks)


class BurnInWatch:
    """Of each kind of finding, it keeps the first."""

    def __init__(self, on_cpu: bool) -> None:
        self.count, self._bar = 0, 1 + (SLOWER_ON_CPU if on_cpu else SLOWER)
        self._first, self._slow = list[BurnInWindow](), list[BurnInWindow]()
        self._found: dict[str, Notice] = {}

    def add(self, window: BurnInWindow) -> None:
        self.count += 1
        if len(self._first) < FIRST:
            self._first.append(window)
        slow = window.step_ms > self._bar * median(own.step_ms for own in self._first)
        self._slow = [*self._slow, window][:LASTING] if slow else []
        for notice in self._notices(window):
            self._found.setdefault(notice.code, notice)

    def findings(self) -> list[Notice]:
        return list(self._found.values())

    def _notices(self, window: BurnInWindow) -> Iterator[Notice]:
        at = f"between {window.start_s:,.0f} and {window.end_s:,.0f} s of the burn-in"
        if len(self._slow) == LASTING:
            yield self._slowdown(self._slow[0], window)
        longest = max(rank.longest_ms for rank in window.ranks)
        if longest > max(STALL * window.step_ms, window.step_ms + STALL_MS):
            text = f"A step first stalled {at}: {longest:,.0f} ms against {window.step_ms:.4g}."
            yield warning("burn_in_stall", text, at_s=window.start_s, longest_ms=longest)
        for number, rank in enumerate(window.ranks):
            who, facts = f"rank {number} on {rank.host}", {"at_s": window.start_s, "rank": number}
            if reasons := [own for own in rank.throttle_reasons or () if own != "power cap"]:
                text = f"The GPU of {who} was first throttled {at}: {', '.join(reasons)}."
                yield warning("burn_in_throttled", text, **facts)
            if errors := (rank.ecc_corrected or 0) + (rank.ecc_uncorrected or 0):
                text = f"The GPU of {who} first had ECC errors {at}: {errors:,}."
                yield warning("burn_in_ecc_errors", text, **facts)
            if rank.changed:
                text = f"The same computation gave another result on {who}, {at}."
                yield warning("burn_in_results_changed", text, **facts)

    def _slowdown(self, first: BurnInWindow, latest: BurnInWindow) -> Notice:
        def rises(value: Callable[[RankWindow], float | None]) -> list[float]:
            return [
                (value(rank) or 0) / (median(value(w.ranks[at]) or 0 for w in self._first) or 1)
                for at, rank in enumerate(latest.ranks)
            ]

        factors = rises(lambda own: own.probe_ms if own.work_ms is None else own.work_ms)
        worst = factors.index(max(factors))
        others = sorted(factors)[:-1] or [1.0]
        rank = worst if factors[worst] > self._bar * max(1.0, median(others)) else None
        factor = latest.step_ms / median(own.step_ms for own in self._first)
        who = (
            "No single rank explains it."
            if rank is None
            else (f"It comes from rank {rank} on {latest.ranks[rank].host}.")
        )
        text = (
            f"From {first.start_s:,.0f} s into the burn-in, steps took {factor:.2f} times as long."
        )
        return warning("burn_in_slowdown", f"{text} {who}", at_s=first.start_s, rank=rank)
