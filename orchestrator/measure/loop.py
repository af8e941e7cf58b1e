"""The timed loop. It never waits for the device, so it runs as a training loop would."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..launch.beacon import Beacon, Stage
from ..runtime.phases import Step
from ..runtime.world import World
from .clock import Clock
from .evidence import on_host
from .waits import Waits

LAUNCH_SAMPLES = 3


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
    waits: Waits
    beacon: Beacon
    named: Callable[[str], AbstractContextManager[Any]] = nullcontext

    def run(self, stage: Stage, count: int, keep_losses: bool = False) -> Window:
        """Without a `prepare`, each step starts at the mark that ended the one before."""
        window, end = Window(self.clock), self.clock.mark()
        for number in range(1, count + 1):
            self.beacon.enter(stage, number)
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
            self.beacon.tick()
            if self.step.prepare is not None:
                self.step.prepare()
            world.barrier()
            began = time.perf_counter()
            self.step.run()
            samples.append((time.perf_counter() - began) * 1e3)
        return statistics.median(samples)
