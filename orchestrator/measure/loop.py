"""The timed loop and its clocks. It never waits for the device, just as a training loop."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals
from ..parallel.mesh import World
from ..results.metrics import METRICS
from . import collectors
from .heartbeat import Heartbeat, Stage


class HostClock:
    def mark(self) -> int:
        return time.perf_counter_ns()

    def between_ms(self, start: Any, end: Any) -> float:
        return (end - start) / 1e6


class CudaClock:
    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between_ms(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end)


class WaitingClock(HostClock):
    """For a device whose events we do not know. Only this clock blocks."""

    def mark(self) -> int:
        torch.accelerator.synchronize()
        return super().mark()


# `mark` is the moment at which the device finishes what it has been given so far. `between_ms`
# takes two marks that the device has passed.
Clock = HostClock | CudaClock


# For each value of a case's `device`.
CLOCKS: dict[str, Clock] = {"cuda": CudaClock(), "cpu": HostClock(), "accelerator": WaitingClock()}

LAUNCH_SAMPLES = 3


@dataclass(frozen=True)
class Step:
    """`run` is timed and returns this rank's loss. `prepare`, if any, comes untimed before it."""

    run: Callable[[], Tensor | None]
    prepare: Callable[[], None] | None = None

    def __call__(self) -> None:
        """One whole step, for callers that do not time it."""
        if self.prepare is not None:
            self.prepare()
        self.run()


@dataclass
class Window:
    """The marks of some steps. They can be read once the device has passed them."""

    clock: Clock
    spans: list[tuple[Any, Any]] = field(default_factory=list)
    wait_marks: list[list[Any]] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)
    last_loss: Tensor | None = None
    losses: list[Tensor] = field(default_factory=list)

    def step_ms(self) -> list[float]:
        return [self.clock.between_ms(start, end) for start, end in self.spans]

    def wait_ms(self) -> list[float]:
        between = self.clock.between_ms
        return [sum(map(between, marks[::2], marks[1::2]), 0.0) for marks in self.wait_marks]


@dataclass(frozen=True)
class Loop:
    step: Step
    clock: Clock
    waits: "Waits"
    heartbeat: Heartbeat
    named: Callable[[str], AbstractContextManager[Any]] = nullcontext

    def run(self, stage: Stage, count: int, keep_losses: bool = False) -> Window:
        """Without a `prepare`, each step starts at the mark that ended the one before."""
        window, end = Window(self.clock), self.clock.mark()
        for number in range(1, count + 1):
            self.heartbeat.enter(stage, number)
            start = end
            if self.step.prepare is not None:
                self.step.prepare()
                self.waits.take()
                start = self.clock.mark()
            began = time.perf_counter()
            with self.named(f"step {number}"):
                window.last_loss = self.step.run()
            window.host_ms.append((time.perf_counter() - began) * 1e3)
            end = self.clock.mark()
            window.spans.append((start, end))
            window.wait_marks.append(self.waits.take())
            if keep_losses and window.last_loss is not None:
                window.losses.append(on_host(window.last_loss))
        return window

    def launch_ms(self, world: World) -> float:
        """The host's time for a step that starts with the GPU idle.

        In the timed loop a host that is ahead blocks on the full queue, and seems slow itself.
        Here that happens only to a step with more launches than the queue holds.
        """
        samples = []
        for _ in range(LAUNCH_SAMPLES):
            self.heartbeat.tick()
            if self.step.prepare is not None:
                self.step.prepare()
            world.barrier()
            began = time.perf_counter()
            self.step.run()
            samples.append((time.perf_counter() - began) * 1e3)
        return statistics.median(samples)


def on_host(loss: Tensor) -> Tensor:
    """A copy that holds nothing up. It can be read once the device has come that far."""
    return loss.detach().to("cpu", non_blocking=True, copy=True)


class Waits:
    """Marks where a rank communicates or waits for the others.

    Collectives give every rank the same step time. A straggler shows in what is left without them.
    """

    def __init__(self, clock: Clock, heartbeat: Heartbeat) -> None:
        self._clock, self._heartbeat = clock, heartbeat
        self._marks: list[Any] = []
        self._depth = 0

    def watch(self, module: nn.Module) -> None:
        torch_internals.wrap_blocking_calls(module, self._around)

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, with the wait for the reduced gradients at its end marked."""
        # A node of our own, whose hook runs before any that the strategy put on the output.
        root = loss.view_as(loss)
        root.register_hook(lambda _: torch_internals.after_backward_compute(self._begin))
        self._heartbeat.tick()
        root.backward()
        self._end()

    def take(self) -> list[Any]:
        """The marks since the last call: start, end, start, end and so on."""
        marks, self._marks = self._marks, []
        return marks

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._begin()
            try:
                return function(*args, **kwargs)
            finally:
                self._end()

        return marked

    def _begin(self) -> None:
        self._heartbeat.tick()
        self._depth += 1
        if self._depth == 1:
            self._marks.append(self._clock.mark())

    def _end(self) -> None:
        self._heartbeat.tick()
        self._depth -= 1
        if self._depth == 0:
            self._marks.append(self._clock.mark())


@contextmanager
def collecting(device: torch.device, steps: int) -> Iterator[dict[str, Any]]:
    """Runs the collectors around timed steps. The block must wait for the device before it ends."""
    functions = {
        name: function
        for name, function in inspect.getmembers(collectors, inspect.isfunction)
        if function.__module__ == collectors.__name__ and not name.startswith("_")
    }
    if odd := functions.keys() ^ {name for name, metric in METRICS.items() if metric.collected}:
        raise TypeError(f"{min(odd)} needs both a collector and a Metric with collected=True.")
    readers = {name: start(device, steps) for name, start in functions.items()}
    values: dict[str, Any] = {}
    yield values
    values |= {name: read() for name, read in readers.items()}
