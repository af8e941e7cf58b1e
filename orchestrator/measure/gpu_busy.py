"""The share of a step in which a kernel runs, from the samples that the driver takes anyway.

A profiler would be more exact, but it takes seconds to start and then slows the later cases.
"""

import math
import statistics
import time
from collections.abc import Sequence

from ..parallel.mesh import World
from ..results.records import RankResult
from . import nvml
from .heartbeat import Stage
from .loop import Loop

# The driver samples about every 0.2 s, so at least four samples fall inside.
WINDOW_MS = 1000


def sampled_long_enough(result: RankResult, loop: Loop, world: World) -> RankResult:
    """Runs more steps if the timed ones were too short. Every rank has to call this."""
    step_ms = statistics.fmean(result.step_ms)
    steps = math.ceil(WINDOW_MS / max(filter(None, world.share(step_ms)), default=step_ms))
    gpu = nvml.Device(str(result.device_uuid))
    if steps <= len(result.step_ms) or all(world.share((gpu.processes() or 1) > 1)):
        return result
    world.barrier()
    began_us = now_us()
    loop.run(Stage.BREAKDOWN, steps)
    world.synchronize()
    return result.replace(gpu_busy_share=busy_since(gpu, began_us))


def now_us() -> int:
    return time.time_ns() // 1000


def busy_since(gpu: nvml.Device, began_us: int) -> float | None:
    """Of a long time, the driver has kept only the end. Its samples are of all processes."""
    ended_us = now_us()
    if (gpu.processes() or 1) > 1:
        return None
    return mean_inside(gpu.busy_samples(began_us), began_us, ended_us)


def mean_inside(samples: Sequence[tuple[int, int]], began_us: int, ended_us: int) -> float | None:
    """A sample is a time, and the percentage since the one before. The first began too early."""
    inside = [percent for at, percent in sorted(samples) if began_us < at <= ended_us][1:]
    return statistics.fmean(inside) / 100 if inside else None
