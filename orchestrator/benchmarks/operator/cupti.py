"""What the GPU really ran during some calls, on any stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_internals
from ...measure.traces import covered


class CaptureLost(RuntimeError):
    """CUPTI is not available, or has dropped records."""


@dataclass(frozen=True)
class Activity:
    """A kernel, copy or fill."""

    name: str
    start_ns: int
    end_ns: int
    side_stream: bool


class Capture:
    """Brackets each call with a marker kernel, with the whole device idle on both sides of it."""

    def __init__(self, device: torch.device) -> None:
        # No workload fills a tensor of this dtype, so the kernel's name is the marker's alone.
        self._marker = torch.empty(1, dtype=torch.uint16, device=device)
        self._count = 0
        self.calls: list[list[Activity]] = []

    def call(self, run: Callable[[], Any]) -> None:
        self._mark()
        torch.cuda.synchronize()
        result = run()
        self._mark()
        del result
        self._count += 1

    def _mark(self) -> None:
        torch.cuda.synchronize()
        self._marker.fill_(1)

    def _split(self, events: Sequence[tuple[str, int, int, int]]) -> None:
        inside, markers, home = False, 0, 0
        for name, start_ns, end_ns, stream in sorted(events, key=lambda event: event[1]):
            if "FillFunctor<unsigned short>" in name:
                inside, markers, home = not inside, markers + 1, stream
                if inside:
                    self.calls.append([])
            elif inside:
                self.calls[-1].append(Activity(name, start_ns, end_ns, stream != home))
        if markers != 2 * self._count:
            raise CaptureLost(
                f"CUPTI reported {markers} of {2 * self._count} markers. If it is not available "
                "here, or another profiler is running, use timer=events."
            )


@contextmanager
def capture(device: torch.device) -> Iterator[Capture]:
    """Afterwards, `calls` holds the activities of each call."""
    recording = Capture(device)
    with torch_internals.device_events() as events:
        yield recording
        torch.cuda.synchronize()
    recording._split(events)


def busy_ms(activities: Sequence[Activity]) -> float:
    """The time in which at least one of them ran."""
    return covered((activity.start_ns, activity.end_ns) for activity in activities) / 1e6
