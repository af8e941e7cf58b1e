"""Follows one emulated step: its compute, its collectives, and the waits between their streams.

Only the compute stream is timed. Another stream merely passes on what it has waited for.
"""

import bisect
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ..parallel.intercept import CollectiveCall
from ..results.timeline import Message, Moment, PiecePart, StepPiece, StepTimeline
from .loop import CLOCKS

# A GPU that is no further behind the host than this has been waiting for work.
CAUGHT_UP_MS = 0.2


@dataclass
class _Point:
    """Compute stops at `mark`. It goes on at `resumed`, after a stand-in or after our own work."""

    mark: Any
    host_s: float
    part: PiecePart | None = None
    message: Message | None = None
    after: frozenset[int] = frozenset()
    resumed: Any = None


class StepTrace:
    """The id of a point, and of the collective that starts there, is its place in the step."""

    def __init__(self, device: torch.device) -> None:
        self._module, self._clock = torch.get_device_module(device), CLOCKS[device.type]
        self._main = self._module.current_stream()
        self._has_streams = self._main.record_event() is not None
        self._points: list[_Point] = []
        # What each other stream, and each event, comes after.
        self._behind: dict[Any, frozenset[int]] = defaultdict(frozenset)
        self._marking = False
        self._awaited, self._settled = set[int](), set[int]()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Its block is the step. The device must be idle, so that both clocks start together."""
        kind = self._module.Event
        record, wait = kind.record, kind.wait

        def recorded(event: Any, stream: Any = None) -> None:
            record(event, stream)
            if self._has_streams and not self._marking:
                self._behind[event] = self._position(stream)

        def waited(event: Any, stream: Any = None) -> None:
            wait(event, stream)
            self._wait(self._behind.get(event, frozenset()), stream)

        self.begin("other")
        with mock.patch.multiple(kind, record=recorded, wait=waited):
            yield
        self.begin("other")

    def begin(self, part: PiecePart) -> None:
        self._add(part=part)

    def resume(self) -> None:
        """What has happened since the last point is not the step's work."""
        self._points[-1].resumed = self._mark()

    def issue(self, call: CollectiveCall) -> Callable[[], Callable[[], None]]:
        """Call the result after the stand-in. That gives what to call when the work is awaited."""
        stream, number = self._side(None), len(self._points)
        after = frozenset({number}) if stream is None else self._behind[stream]
        self._add(message=call.message, after=after)

        def awaited() -> None:
            self._awaited.add(number)
            self._wait(frozenset({number}), None)

        def done() -> Callable[[], None]:
            self.resume()
            return awaited

        return done

    def timeline(self) -> StepTimeline:
        """Once the device is idle again."""
        points, between = self._points, self._clock.between_ms
        passed = [between(points[0].mark, point.mark) for point in points]
        distinct = tuple(dict.fromkeys(own.message for own in points if own.message))
        messages: dict[Message | None, int] = {own: at for at, own in enumerate(distinct)}
        afters = [self._after(number, passed) for number in range(len(points))]
        needed = set[int]().union(*afters)
        pieces, moments, ms, unawaited = list[StepPiece](), list[Moment](), 0.0, list[int]()
        part: PiecePart = "other"
        for number, (before, point) in enumerate(itertools.pairwise(points), start=1):
            ms += between(before.resumed or before.mark, point.mark)
            after, message = afters[number], messages.get(point.message)
            if point.part is not None:
                # DDP's reducer waits in C++, at the end of backward.
                after, unawaited = tuple(unawaited), []
            elif point.message and number not in self._awaited:
                unawaited.append(number)
            if point.part or point.message or after or number in needed:
                moments.append(Moment(ms, number, message, after))
                ms = 0.0
            if point.part is not None:
                pieces.append(StepPiece(part, 0, tuple(moments)))
                part, moments = point.part, []
        stand_ins = sum(between(own.mark, own.resumed) for own in points if own.message)
        return StepTimeline(distinct, tuple(pieces), {}, stand_in_ms=stand_ins)

    def _after(self, number: int, passed: list[float]) -> tuple[int, ...]:
        """A collective on another stream also waits for the host, which may be ahead of the GPU."""
        point = self._points[number]
        if point.message is None:
            return tuple(sorted(point.after))
        host_ms = (point.host_s - self._points[0].host_s) * 1e3 + CAUGHT_UP_MS
        reached = min(max(0, bisect.bisect_right(passed, host_ms) - 1), number)
        if number in point.after or reached == number:
            return tuple(sorted({own for own in point.after if self._sends(own)} | {number}))
        # The id of a point with a message stands for the end of that message.
        reached = next(own for own in range(reached, -1, -1) if not self._sends(own))
        return tuple(sorted(self._pruned(point.after | {reached})))

    def _position(self, stream: Any) -> frozenset[int]:
        if (side := self._side(stream)) is not None:
            return self._behind[side]
        self._add()
        return frozenset({len(self._points) - 1})

    def _wait(self, ids: frozenset[int], stream: Any) -> None:
        if (side := self._side(stream)) is not None:
            self._behind[side] = self._pruned(self._behind[side] | ids)
        elif pending := frozenset(filter(self._sends, ids)) - self._settled:
            self._settled |= pending
            self._add(after=pending)

    def _pruned(self, ids: frozenset[int]) -> frozenset[int]:
        """The latest point of compute implies the others, and so does a group's latest message."""
        latest = {(m := self._points[own].message) and m[1:4]: own for own in sorted(ids)}
        return frozenset(latest.values())

    def _sends(self, number: int) -> bool:
        return self._points[number].message is not None

    def _side(self, stream: Any) -> Any:
        """The stream, by default the current one. None if that is the compute stream."""
        stream = self._module.current_stream() if stream is None else stream
        return stream if self._has_streams and stream != self._main else None

    def _add(self, **facts: Any) -> None:
        self._points.append(_Point(self._mark(), time.perf_counter(), **facts))

    def _mark(self) -> Any:
        self._marking = True
        with self._module.stream(self._main):
            mark = self._clock.mark()
        self._marking = False
        return mark
