"""How many samples to take."""

import time
from collections.abc import Sequence

from ...results.stats import median_interval
from .calls import Call
from .config import Timer
from .timers import Timers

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
    return (
        4 + sum(count for count, _ in samples.kernels.values()) / samples.captured
        if samples.captured
        else 0
    )
