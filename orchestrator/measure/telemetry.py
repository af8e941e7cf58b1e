"""Samples a GPU's energy, temperature, clock, throttle reasons and ECC errors beside timed work."""

import itertools
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, Self

from . import nvml

# The energy counter moves about every 0.1 s. Each poll that sees it move has an exact reading at a
# nearly exact time, so power is taken between the first such poll and the last.
POLL_S, SHORTEST_S = 0.025, 1.0
# A long window needs fewer polls for the same relative error.
POLL_SHARE, LONGEST_POLL_S = 1 / 400, 1.0
HEALTH_EVERY = 10


@dataclass(frozen=True)
class Reading:
    """All that is kept of the samples so far. A move is a time in s and the counter in J."""

    joules: float | None = None
    first_move: tuple[float, float] | None = None
    last_move: tuple[float, float] | None = None
    first: nvml.Health | None = None
    worst: nvml.Health | None = None

    def with_energy(self, at_s: float, joules: float | None) -> Self:
        if joules is None or self.joules in (None, joules):
            return replace(self, joules=joules)
        move = at_s, joules
        return replace(self, joules=joules, first_move=self.first_move or move, last_move=move)

    def with_health(self, now: nvml.Health) -> Self:
        return replace(self, first=self.first or now, worst=now.worse(self.worst or now))

    def power(self) -> dict[str, Any]:
        """Fields of a RankResult: the mean power, or why there is none."""
        if self.joules is None:
            return {"no_energy": "NVML has no energy counter for this GPU"}
        (began_s, before), (ended_s, after) = self.first_move or (0, 0), self.last_move or (0, 0)
        if ended_s - began_s < SHORTEST_S:
            return {"no_energy": f"NVML's counter needs over {SHORTEST_S:g} s of timed steps"}
        if self.worst is not None and (self.worst.processes or 1) > 1:
            return {"no_energy": "other processes used the GPU"}
        return {"power_w": (after - before) / (ended_s - began_s)}

    def health(self) -> dict[str, Any]:
        """Fields of a RankResult."""
        if self.first is None or self.worst is None:
            return {}

        def since(now: int | None, before: int | None) -> int | None:
            return None if now is None or before is None else now - before

        return {
            "temperature_c": self.worst.temperature_c,
            "min_sm_clock_mhz": self.worst.sm_clock_mhz,
            "throttle_reasons": self.worst.throttle_reasons,
            "ecc_corrected": since(self.worst.ecc_corrected, self.first.ecc_corrected),
            "ecc_uncorrected": since(self.worst.ecc_uncorrected, self.first.ecc_uncorrected),
        }


class Telemetry:
    """Samples from a thread while it is entered. Without a GPU it does nothing."""

    def __init__(self, gpu: nvml.Device | None) -> None:
        self._gpu, self._ended, self.reading = gpu, threading.Event(), Reading()
        self._thread = threading.Thread(target=self._sample, name="telemetry", daemon=True)

    def __enter__(self) -> Self:
        if self._gpu is not None:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        # In a forked child the thread is gone, and may have taken the event's lock with it.
        if self._thread.is_alive():
            self._ended.set()
            self._thread.join()

    def metrics(self) -> dict[str, Any]:
        """Fields of a RankResult."""
        return self.reading.power() | self.reading.health() if self._gpu else {}

    def _sample(self) -> None:
        assert self._gpu is not None
        gpu, began = self._gpu, time.monotonic()
        for poll in itertools.count():
            joules, now = gpu.energy_j(), time.monotonic()
            self.reading = self.reading.with_energy(now, joules)
            if poll % HEALTH_EVERY == 0:
                self.reading = self.reading.with_health(gpu.health())
            if self._ended.wait(min(max(POLL_S, (now - began) * POLL_SHARE), LONGEST_POLL_S)):
                self.reading = self.reading.with_health(gpu.health())
                return
