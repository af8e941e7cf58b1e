"""duration_s: goes on stepping in windows, saves each as it ends, and keeps only the findings."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import torch

from ..parallel.mesh import World
from ..results import folder
from ..results.burn_in import BurnInWatch, BurnInWindow, RankWindow
from ..results.case import Case
from ..results.files import to_json
from ..results.records import RankResult
from ..results.warnings import warning
from . import nvml
from .heartbeat import Stage
from .loop import Loop
from .telemetry import Telemetry

WINDOWS, SHORTEST_S, LONGEST_S, MOST_STEPS = 20, 1.0, 30.0, 10_000
# The side of the matrices whose product must come out the same in every window.
_SIDES = {"cpu": 256, "cuda": 4096, "accelerator": 1024}
_PROBES = 3


def burn_in(
    result: RankResult,
    case: Case,
    loop: Loop,
    world: World,
    path: Path | None,
    alone: bool = False,
    is_wrong: Callable[[], bool] = lambda: False,
) -> RankResult:
    """Every rank has to call this. With `alone`, a rank's steps wait for no other."""
    assert case.duration_s is not None
    gpu = nvml.Device(str(result.device_uuid)) if case.device == "cuda" else None
    window_s = min(max(case.duration_s / WINDOWS, SHORTEST_S), LONGEST_S)
    step_ms = max(world.share(fmean(result.step_ms)))
    probe, watch = _probe(case, loop, world), BurnInWatch(case.device == "cpu")
    began, now_s = time.monotonic(), 0.0
    while now_s < case.duration_s:
        steps = min(math.ceil(min(window_s, case.duration_s - now_s) * 1e3 / step_ms), MOST_STEPS)
        world.align()
        with Telemetry(gpu) as telemetry:
            marks = loop.run(Stage.BURN_IN, steps)
            world.synchronize()
        sampled = telemetry.metrics()
        sampled.pop("no_energy", None)
        times, (probe_ms, changed) = marks.step_ms(), probe()
        work = [ms - wait for ms, wait in zip(times, marks.wait_ms(), strict=True)]
        own = RankWindow(
            host=str(result.host),
            mean_ms=fmean(times),
            median_ms=median(times),
            longest_ms=max(times),
            work_ms=median(work) if alone or result.wait_ms else None,
            probe_ms=probe_ms,
            changed=is_wrong() or changed,
            **sampled,
        )
        ranks, ends = zip(*world.share((own, time.monotonic() - began)), strict=True)
        window = BurnInWindow(start_s=now_s, end_s=max(ends), steps=steps, ranks=list(ranks))
        watch.add(window)
        now_s, step_ms = window.end_s, max(rank.mean_ms for rank in ranks)
        if world.rank == 0 and path is not None:
            try:
                _append(path, window)
            except OSError as error:
                text = f"Not every window of the burn-in could be saved: {error.strerror}."
                result = result.warned(warning("windows_unwritten", text))
    return result.replace(burn_in_windows=watch.count).warned(*watch.findings())


def windows_file(run: str | None, case: Case, replicate: int) -> Path | None:
    """An earlier try of this launch leaves its windows in the same file."""
    return (
        None
        if run is None
        else Path(run, folder.BURN_IN, f"{folder.stem_of(case)}.{replicate}.jsonl")
    )


def _append(path: Path, window: BurnInWindow) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(to_json(window) + "\n")


def _probe(case: Case, loop: Loop, world: World) -> Callable[[], tuple[float, bool]]:
    """It multiplies the same matrices, and gives the time and whether the product has changed."""
    side, generator = _SIDES[case.device], torch.Generator(world.device).manual_seed(0)
    left, right = torch.randn(2, side, side, generator=generator, device=world.device).unbind()
    first = left @ right

    def probe() -> tuple[float, bool]:
        runs = [(loop.clock.mark(), left @ right, loop.clock.mark()) for _ in range(_PROBES)]
        changed = not all(torch.equal(product, first) for _, product, _ in runs)
        return min(loop.clock.between_ms(start, end) for start, _, end in runs), changed

    return probe
