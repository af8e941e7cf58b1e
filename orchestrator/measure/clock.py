"""Points in time on the device that does the work."""

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any:
        """The moment at which the device finishes what it has been given so far."""

    def between_ms(self, start: Any, end: Any) -> float:
        """The time between two marks that the device has passed."""


class HostClock:
    def mark(self) -> int:
        return time.perf_counter_ns()

    def between_ms(self, start: int, end: int) -> float:
        return (end - start) / 1e6


class CudaClock:
    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between_ms(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return start.elapsed_time(end)


class WaitingClock(HostClock):
    """For a device whose events we do not know. Only this clock blocks."""

    def mark(self) -> int:
        torch.accelerator.synchronize()
        return super().mark()


def clock_for(device: str) -> Clock:
    """For a case's `device`."""
    clocks: dict[str, type[Clock]] = {"cuda": CudaClock, "cpu": HostClock}
    return clocks.get(device, WaitingClock)()
