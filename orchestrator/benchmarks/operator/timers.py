"""The timers, and how many rounds of samples they take. A round interleaves the variants."""

import random
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from ... import torch_internals
from ...measure import nvtx
from ...results.stats import median_interval
from ...workloads.ops.base import Unsupported
from . import cupti
from .calls import Call, CallFailed
from .config import Timer
from .cupti import Activity

DEFAULT_CPU_CACHE_BYTES = 64 * 2**20


class Cache:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def size_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.get_device_properties(self._device).L2_cache_size
        with suppress(OSError, ValueError):
            files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
            return max(int(file.read_text().strip().removesuffix("K")) for file in files) * 1024
        return DEFAULT_CPU_CACHE_BYTES

    @cached_property
    def _buffer(self) -> torch.Tensor:
        return torch.empty(2 * self.size_bytes // 4, dtype=torch.float32, device=self._device)

    def flush(self) -> None:
        # Written and then read: dirty lines would be written back at the next kernel's cost.
        self._buffer.zero_()
        self._buffer.sum()


MAX_HOLD_MS = 50.0
MAX_GRAPH_CALLS = 100


@dataclass
class Samples:
    """What is known of one variant's time so far."""

    step_ms: list[float] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)
    end_to_end_ms: list[float] = field(default_factory=list)
    # For each kernel's name: its launches and their time, over `captured` calls.
    kernels: dict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0, 0.0]))
    captured: int = 0
    side_stream: bool = False
    replay: Callable[[], float] | None = None


class Timers:
    def __init__(
        self, settings: Timer, device: torch.device, cache: Cache, tick: Callable[[], None]
    ) -> None:
        self.settings, self.samples = settings, defaultdict[Call, Samples](Samples)
        self._device, self._cache, self._tick = device, cache, tick
        self._queues, self._cold = device.type != "cpu", settings.cache == "cold"
        self._order, self._named = random.Random(0), nvtx.ranges(device)

    def take(self, calls: Sequence[Call], rounds: int) -> None:
        """Adds `rounds` samples to each call's `step_ms`."""
        name = self.settings.name
        if name == "kernel":
            for call, activities in self.capture(calls, rounds):
                wanted = (self.settings.kernels or "").lower()
                matching = [activity for activity in activities if wanted in activity.name.lower()]
                self.samples[call].step_ms.append(cupti.busy_ms(matching))
            return
        timers: dict[str, Callable[[Call], float]] = {
            "events": self._by_events,
            "graph": self._by_graph,
            "host": lambda call: self.by_host(call, self._cold)[0],
            "wall": lambda call: self.by_host(call, self._cold)[1],
        }
        for call in self._interleaved(calls, rounds):
            self.samples[call].step_ms.append(timers[name](call))

    def take_host_times(self, calls: Sequence[Call], rounds: int) -> None:
        """A pass of its own, since CUPTI slows every launch."""
        for call in self._interleaved(calls, rounds):
            self.by_host(call, cold=False)

    def by_host(self, call: Call, cold: bool) -> tuple[float, float]:
        """The time until the call returns, and the time until the device has finished it."""
        with call.ready() as run:
            if cold:
                self._cache.flush()
            if self._queues:
                torch.accelerator.synchronize()
            began = time.perf_counter_ns()
            result = run()
            finished = returned = time.perf_counter_ns()
            if self._queues:
                torch.accelerator.synchronize()
                finished = time.perf_counter_ns()
            del result
        samples = self.samples[call]
        samples.host_ms.append((returned - began) / 1e6)
        samples.end_to_end_ms.append((finished - began) / 1e6)
        return samples.host_ms[-1], samples.end_to_end_ms[-1]

    def capture(self, calls: Sequence[Call], rounds: int) -> list[tuple[Call, list[Activity]]]:
        try:
            order, recording = self._record(calls, rounds)
        except cupti.CaptureLost:
            order, recording = self._record(calls, rounds)
        for call, activities in zip(order, recording.calls, strict=True):
            samples = self.samples[call]
            samples.captured += 1
            for activity in activities:
                samples.side_stream |= activity.side_stream
                samples.kernels[activity.name][0] += 1
                samples.kernels[activity.name][1] += (activity.end_ns - activity.start_ns) / 1e6
        return list(zip(order, recording.calls, strict=True))

    def _record(self, calls: Sequence[Call], rounds: int) -> tuple[list[Call], cupti.Capture]:
        order = []
        with cupti.capture(self._device) as recording:
            for call in self._interleaved(calls, rounds):
                order.append(call)
                with call.ready() as run:
                    if self._cold:
                        self._cache.flush()
                    recording.call(run)
        return order, recording

    def _interleaved(self, calls: Sequence[Call], rounds: int) -> Iterator[Call]:
        """In a new order each round: a variant runs faster after one that draws less power."""
        for _ in range(rounds):
            for call in self._order.sample(calls, len(calls)):
                self._tick()
                if self.settings.pause_ms:
                    time.sleep(self.settings.pause_ms / 1e3)
                with self._named(call.name):
                    yield call

    def _by_events(self, call: Call) -> float:
        samples = self.samples[call]
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with call.ready() as run:
            if self._cold:
                self._cache.flush()
            if samples.side_stream:
                # No sleep holds another stream, and no event of ours waits for it.
                torch.cuda.synchronize()
            else:
                # A bounded sleep, so a call that synchronises cannot deadlock.
                torch_internals.hold_stream(min(MAX_HOLD_MS, 0.1 + 2 * max(samples.host_ms)))
            start.record()
            result = run()
            if samples.side_stream:
                torch.cuda.synchronize()
            end.record()
            torch.cuda.synchronize()
            del result
        return start.elapsed_time(end)

    def _by_graph(self, call: Call) -> float:
        samples = self.samples[call]
        if samples.replay is None:
            samples.replay = self._as_graph(call)
        return samples.replay()

    def _as_graph(self, call: Call) -> Callable[[], float]:
        """The flush and the preparation are in the graph too, outside a pair of event nodes."""
        samples = self.samples[call]
        if samples.side_stream or not samples.kernels:
            cause = "uses another stream" if samples.side_stream else "launches nothing"
            raise CallFailed(call) from Unsupported(f"it {cause}, which timer=graph cannot time")
        # With nothing between calls, many share one pair of events and its cost of about 2 µs.
        repeats = 1
        if not self._cold and not call.needs_preparing:
            repeats = max(1, min(MAX_GRAPH_CALLS, int(5 / min(samples.end_to_end_ms))))
        start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        _refuse_synchronising(call)
        with torch.cuda.graph(graph), call.ready() as run:
            if self._cold:
                self._cache.flush()
            start.record()
            for _ in range(repeats):
                run()
            end.record()

        def replay() -> float:
            graph.replay()
            torch.cuda.synchronize()
            return start.elapsed_time(end) / repeats

        replay()
        return replay


def _refuse_synchronising(call: Call) -> None:
    """A capture that fails can leave CUDA unusable, so the usual cause is ruled out first."""
    mode = torch.cuda.get_sync_debug_mode()
    with call.ready() as run:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise Unsupported("it waits for the GPU, which timer=graph cannot capture") from None
        finally:
            torch.cuda.set_sync_debug_mode(mode)


MIN_SAMPLES = 6
FIRST_ROUNDS = 20
# A larger capture could overflow CUPTI's buffers.
MAX_ROUNDS_AT_ONCE = 1000
MAX_LAUNCHES_AT_ONCE = 100_000
DEFAULT_ERROR, DEFAULT_SAMPLES, DEFAULT_TIME_S = 0.02, 160, 0.25
WARM_UP_S, MAX_WARM_UP = 0.002, 50


def warm_up(timers: Timers, call: Call, count: int | None) -> None:
    """By default at least two calls and 2 ms, beyond the checked call that compiled and tuned."""
    spent_s, done = 0.0, 0
    while done < (MAX_WARM_UP if count is None else max(1, count)):
        spent_s += timers.by_host(call, cold=False)[1] / 1e3
        done += 1
        if count is None and (spent_s > DEFAULT_TIME_S or (done >= 2 and spent_s > WARM_UP_S)):
            break


def sample(timers: Timers, calls: Sequence[Call], steps: int | None) -> None:
    """Every variant gets the same number of samples."""
    settings, began, taken = timers.settings, time.perf_counter(), 0
    time_s = _time_s(settings) * len(calls)
    round_s = sum(min(timers.samples[call].end_to_end_ms) / 1e3 for call in calls)
    round_s += len(calls) * settings.pause_ms / 1e3
    # At once: FIRST_ROUNDS, then as many as there are so far, so there are few captures.
    while True:
        left_s = time_s - (time.perf_counter() - began)
        if steps is not None:
            wanted = steps - taken
        elif taken and (left_s <= 0 or _enough(timers, calls, taken)):
            return
        else:
            wanted = max(MIN_SAMPLES - taken, 1, min(taken or FIRST_ROUNDS, int(left_s / round_s)))
        launches = sum(_launches(timers, call) for call in calls)
        room = max(1, int(MAX_LAUNCHES_AT_ONCE / launches)) if launches else FIRST_ROUNDS
        rounds = min(wanted, MAX_ROUNDS_AT_ONCE, room if settings.name == "kernel" else wanted)
        if rounds <= 0:
            return
        timers.take(calls, rounds)
        taken += rounds
        round_s = (time.perf_counter() - began) / taken


def is_narrow(samples: Sequence[float], error: float) -> bool:
    interval = median_interval(samples)
    return interval is not None and interval[1] - interval[0] <= error * (interval[0] + interval[1])


def _time_s(settings: Timer) -> float:
    if settings.time_s is not None:
        return settings.time_s
    return DEFAULT_TIME_S if settings.target_error is None else 10.0


def _enough(timers: Timers, calls: Sequence[Call], taken: int) -> bool:
    settings = timers.settings
    if settings.target_error is None and settings.time_s is not None:
        return False
    if settings.target_error is None and taken >= DEFAULT_SAMPLES:
        return True
    error = settings.target_error or DEFAULT_ERROR
    return all(is_narrow(timers.samples[call].step_ms, error) for call in calls)


def _launches(timers: Timers, call: Call) -> float:
    samples = timers.samples[call]
    launches = sum(count for count, _ in samples.kernels.values())
    return 4 + launches / samples.captured if samples.captured else 0
