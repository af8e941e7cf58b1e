"""Turns the moments at which a script passes from one part of a step to another into times."""

import time
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field


class LoopPart(IntEnum):
    INPUT = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    WAIT = 4
    OTHER = 5


class StepRow(Struct, array_like=True):
    """One step of one rank. `starved_ms` is the time in which the GPU waited for the host."""

    number: int = 0
    parts_ms: list[float] = field(default_factory=lambda: [0.0] * len(LoopPart))
    host_ms: float = 0.0
    starved_ms: float = 0.0
    samples: int | None = 0
    tokens: int | None = 0
    # With the padding.
    positions: int | None = 0
    size: int | None = 0
    # Forward calls without gradients, those of them in eval mode, and calls that save a state.
    inferences: int = 0
    evaluations: int = 0
    saves: int = 0
    skipped: bool = False
    memory_bytes: int | None = None

    @property
    def ms(self) -> float:
        return sum(self.parts_ms)


def pause_finder(rows: Sequence[StepRow]) -> Callable[[StepRow], set[str]]:
    """What over a quarter of the steps do belongs to a step, as a teacher model or an EMA does."""
    quartile = 3 * (len(rows) - 1) // 4
    evaluations = sorted(row.evaluations for row in rows)[quartile]
    saves = sorted(row.saves for row in rows)[quartile]

    def pauses(row: StepRow) -> set[str]:
        found = {"evaluation": row.evaluations > evaluations, "checkpoint": row.saves > saves}
        return {kind for kind, present in found.items() if present}

    return pauses


class StepLog(Struct):
    """At most `limit` rows: of a longer run, a random sample that is the same on all ranks."""

    limit: int
    rows: list[StepRow] = []
    count: int = 0
    # One step in so many is kept.
    spacing: int = 1
    # For each kind of pause: how many of the dropped steps had it, and how long those took.
    dropped: dict[str, tuple[int, float]] = {}


class Sampler:
    def __init__(self, limit: int) -> None:
        self.log = StepLog(limit)
        self._pauses: Callable[[StepRow], set[str]] = lambda _: set()

    def add(self, row: StepRow) -> None:
        log = self.log
        log.count += 1
        if self._keeps(row):
            log.rows.append(row)
        if len(log.rows) > log.limit:
            log.spacing, self._pauses = 2 * log.spacing, pause_finder(log.rows)
            log.rows = list(filter(self._keeps, log.rows))

    def _keeps(self, row: StepRow) -> bool:
        # Not every n-th step, which could always or never be the one that logs.
        if zlib.crc32(b"%d" % (row.number * 2654435761)) % self.log.spacing == 0:
            return True
        if kind := pause_name(self._pauses(row)):
            count, ms = self.log.dropped.get(kind, (0, 0.0))
            self.log.dropped[kind] = count + 1, ms + row.ms
        return False


def pause_name(kinds: set[str]) -> str:
    return " and ".join(sorted(kinds, reverse=True))


class Marker(Protocol):
    """A device's clock. None stands for the host's own time."""

    def mark(self) -> Any: ...

    def passed(self, mark: Any) -> bool: ...

    def between_ms(self, start: Any, end: Any) -> float:
        """`start` is not used again."""


class _Mark(NamedTuple):
    on_device: Any
    host_ns: int
    # What begins here, and what is called with the step that ends here.
    part: LoopPart
    on_step: Callable[[StepRow], None] | None


# A GPU that is no further behind the host than this has been waiting for work. One that is
# shared passes a mark a time slice late, which a long pause of the host must outweigh.
CAUGHT_UP_MS, CAUGHT_UP_SHARE = 0.2, 0.1
# More than the two clocks drift apart, so that no lag builds up from that.
_DRIFT = 1e-4
_MOST_PENDING = 256
# Short steps are read several at a time, which costs each of them less.
_READ_EVERY_NS = 30_000_000


class Timeline:
    """It never waits for the device. A mark is read once the device has passed it."""

    def __init__(self, marker: Marker | None, part: LoopPart) -> None:
        """The device must have no work left, as its lag behind the host is counted from here."""
        self._marker, self._pending = marker, deque[_Mark]()
        self._row, self._lag_ms, self._starved = StepRow(), 0.0, [0.0] * len(LoopPart)
        self._read_ns = -_READ_EVERY_NS - 1
        self.switch(part)
        self._last = self._pending.pop()

    def switch(self, part: LoopPart, on_step: Callable[[StepRow], None] | None = None) -> None:
        """With `on_step`, a step ends here as well."""
        on_device, now_ns = self._marker and self._marker.mark(), time.perf_counter_ns()
        self._pending.append(_Mark(on_device, now_ns, part, on_step))
        if (on_step and now_ns - self._read_ns > _READ_EVERY_NS) or (
            len(self._pending) > _MOST_PENDING
        ):
            self._read_ns = now_ns
            self.read()

    def read(self) -> None:
        marker, pending = self._marker, self._pending
        # A device passes the marks in their order.
        passed = bisect_left(
            pending, True, key=lambda own: marker is not None and not marker.passed(own.on_device)
        )
        for _ in range(passed):
            start, end, row = self._last, pending.popleft(), self._row
            ms = host_ms = (end.host_ns - start.host_ns) / 1e6
            if marker is not None:
                ms, before_ms = marker.between_ms(start.on_device, end.on_device), self._lag_ms
                self._lag_ms = max(0.0, before_ms + ms - host_ms * (1 + _DRIFT))
                # A host that was ahead may have caught up by waiting. Outside the model and the
                # optimizer, though, the device gets next to no work.
                if start.part == LoopPart.OTHER:
                    starved = self._lag_ms < max(CAUGHT_UP_MS, CAUGHT_UP_SHARE * ms)
                else:
                    starved = max(before_ms, self._lag_ms) < CAUGHT_UP_MS
                if starved:
                    self._starved[start.part] += ms
            row.parts_ms[start.part] += ms
            row.host_ms += host_ms
            self._last = end
            if end.on_step is not None:
                _, forward, backward, optimizer, _, other = self._starved
                # A busy forward ends caught up too if it synchronises. A backward does not.
                row.starved_ms = (forward + backward if backward else 0.0) + optimizer + other
                self._row, self._starved = StepRow(), [0.0] * len(LoopPart)
                end.on_step(row)
