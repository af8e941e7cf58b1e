"""One rank's measurement of one case, from construction to the last step."""

import gc
import math
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..launch.beacon import Beacon, Stage
from ..records.case import Case
from ..records.result import RankResult
from ..runtime import capture, internals
from ..runtime.build import build_model
from ..runtime.parallel import parallelise
from ..runtime.phases import Passes, make_step
from ..runtime.world import World
from . import interpreter, marks, nvml
from .breakdown import PartClock, compute_ms, take_stock
from .clock import clock_for
from .compilation import CompileWatch
from .evidence import Evidence, has_loss, weight_sizes, witnessed
from .loop import Loop
from .memory import MemoryWatch, forget_memory
from .probe import describe_device
from .profiling import Profiler
from .survey import Survey, step_flops, survey
from .waits import Waits, has_marked_waits


@dataclass
class Stopwatch:
    """Adds up the wall time of some blocks, with the device's work in them finished."""

    world: World
    seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self.world.synchronize()
        began = time.perf_counter()
        yield
        self.world.synchronize()
        self.seconds += time.perf_counter() - began


@dataclass(frozen=True)
class Ready:
    """A case that is set up. `result` has what is known so far."""

    result: RankResult
    passes: Passes
    loop: Loop
    evidence: Evidence | None
    parts: PartClock | None


def measure_rank(
    case: Case,
    world: World,
    beacon: Beacon,
    on_built: Callable[[torch.nn.Module], None],
    files: Path | None = None,
) -> tuple[RankResult, Evidence | None]:
    """The evidence is for the check against eager, if the case has one."""
    compiler, profiler = CompileWatch(beacon), Profiler(case, files, world.rank, world.device)
    with profiler.until_out_of_memory(), capture.own_stream(case):
        ready = _set_up(case, world, beacon, on_built)
        with ready.passes.parallel.executor.context(), interpreter.watched() as interpreted:
            result = _time(ready, compiler, profiler, world)
            result = _look_closer(result, ready, profiler, world)
    return replace(result, interpreted=interpreted.launches > 0), ready.evidence


def _time(ready: Ready, compiler: CompileWatch, profiler: Profiler, world: World) -> RankResult:
    passes, loop, beacon, result = ready.passes, ready.loop, ready.loop.beacon, ready.result
    case, executor = passes.case, passes.parallel.executor
    assert case.warmup is not None and case.steps is not None
    gpu = nvml.Device(str(result.device_uuid)) if case.device == "cuda" else None

    first_step = Stopwatch(world)
    world.barrier()
    with first_step.running(), compiler.unseen() if executor.builds_kernels else nullcontext():
        losses = loop.run(Stage.FIRST_STEP, 1, has_loss(case)).losses
    if executor.after_first_step is not None:
        executor.after_first_step()
    if (case.strategy, case.device) == ("ddp", "cuda") and not case.emulation:
        # DDP replaces its buckets in the second step, and the old ones must not count as memory.
        internals.release_collectives(world.device)
    # A full collection walks all of torch's objects, and would pause each rank at another step.
    gc.collect()
    gc.freeze()
    beacon.enter(Stage.WARM_UP)
    world.barrier()
    losses += loop.run(Stage.WARM_UP, case.warmup, has_loss(case)).losses

    profiler.record_memory(False)
    compile_s = compiler.seconds
    scale = passes.scaler.scale(torch.ones((), device=world.device))
    memory = MemoryWatch(world.device)
    if marks.nsight_is_attached():
        # The warm-up may still be queued.
        world.barrier()
    with marks.measured(world.device):
        world.align()
        window = loop.run(Stage.TIMED_STEPS, case.steps)
        # The last steps are still queued, so these are the clocks under load.
        clocks = gpu.clocks() if gpu else {}
        world.synchronize()
    peaks = memory.peaks()

    loss = window.last_loss.item() if window.last_loss is not None and has_loss(case) else None
    warnings = [
        *result.warnings,
        *compiler.warnings(executor.uses_dynamo, compile_s, case.executor),
    ]
    warnings += executor.warnings() + [marks.ATTACHED] * marks.nsight_is_attached()
    if loss is not None and not math.isfinite(loss):
        warnings.append(f"The loss is {loss}. Kernels may run at another speed on such values.")
    if passes.scaler.get_scale() < scale.item():
        warnings.append(
            "Loss scaling skipped the optimizer in some timed steps. Raise warmup to let it settle."
        )
    if case.device == "cpu" and not memory.resident_was_reset:
        warnings.append(
            "This kernel cannot reset the peak of resident memory, so it covers set-up."
        )
    return replace(
        result,
        step_ms=window.step_ms(),
        host_ms=window.host_ms,
        wait_ms=window.wait_ms() if has_marked_waits(case) else None,
        peak_allocated_bytes=peaks.allocated_bytes,
        peak_reserved_bytes=peaks.reserved_bytes,
        peak_resident_bytes=peaks.resident_bytes,
        setup_peak_bytes=max(result.setup_peak_bytes or 0, memory.earlier_peak_bytes),
        alloc_retries=peaks.retries,
        first_step_s=first_step.seconds,
        warmup_losses=[each.item() for each in losses] or None,
        final_loss=loss,
        warnings=warnings,
        executor_stats=executor.stats() | passes.parallel.stats or None,
        **clocks,
        **compiler.figures(executor.uses_dynamo),
        **(ready.parts.figures() if ready.parts else {}),
    )


def _look_closer(result: RankResult, ready: Ready, profiler: Profiler, world: World) -> RankResult:
    """What takes steps of its own, after the timed ones."""
    case, loop = ready.passes.case, ready.loop
    if case.device == "cuda" and not case.emulation:
        result = replace(result, launch_ms=loop.launch_ms(world))
    if profiler.active:
        result = profiler.added_to(result, loop, ready.passes, world)
    if not case.breakdown:
        return result
    loop.beacon.enter(Stage.BREAKDOWN)
    result = replace(result, **take_stock(loop.step, ready.passes, world))
    if case.processes == 1:
        return replace(result, compute_ms=statistics.fmean(result.step_ms))
    return replace(result, compute_ms=compute_ms(loop, world, len(result.step_ms)))


def _set_up(
    case: Case, world: World, beacon: Beacon, on_built: Callable[[torch.nn.Module], None]
) -> Ready:
    building, materialising, wrapping = Stopwatch(world), Stopwatch(world), Stopwatch(world)
    world.barrier()
    beacon.enter(Stage.CONSTRUCTION)
    with building.running():
        model = build_model(case, world)
    on_built(model.module)
    beacon.tick()
    sizes = weight_sizes(model.module)
    blocks = dict(Counter(type(block).__name__ for block in model.structure.blocks))
    construction_peak_bytes, found = (
        MemoryWatch(world.device).earlier_peak_bytes,
        Survey(model.flops),
    )
    if model.flops is None and model.initialise is not None:
        found = Survey(None, ("FLOPs and MFU are not given: there is no formula for this model.",))
    elif model.flops is None:
        found = survey(model, case)
        forget_memory(world.device)

    beacon.enter(Stage.WRAPPING)
    world.barrier()
    clock = clock_for(case.device)
    waits = Waits(clock, beacon)
    with wrapping.running():
        parallel = parallelise(model, case, world, materialising.running)
        # A lone rank has nobody to wait for, and is left exactly as a bare loop would run it.
        backward: Callable[..., Any] = torch.Tensor.backward
        if has_marked_waits(case):
            waits.watch(parallel.module)
            backward = waits.backward
        passes = Passes(parallel, case, backward)
        step, evidence, parts = make_step(passes, world), None, None
    if case.captures_step:
        step = capture.captured(step, passes)
    if case.checked:
        step, evidence = witnessed(step, passes, sizes)
    if case.breakdown:
        parts = PartClock(passes, clock, case.steps or 0)
        step = parts.around(step)
    beacon.tick()

    samples = None if model.rows is None else model.rows * case.grad_accum
    result = RankResult(
        rank=world.rank,
        host=socket.gethostname(),
        **describe_device(world.device),
        threads=torch.get_num_threads(),
        construct_s=building.seconds + materialising.seconds,
        wrap_s=wrapping.seconds - materialising.seconds,
        setup_peak_bytes=construction_peak_bytes,
        parameters=sum(sizes.values()),
        blocks=blocks,
        samples_per_step=samples,
        tokens_per_step=samples * model.seq_len if samples and model.seq_len else None,
        flops_per_step=step_flops(found.flops, case),
        warnings=[*parallel.warnings, *found.warnings],
    )
    return Ready(
        result,
        passes,
        Loop(step, clock, waits, beacon, marks.ranges(world.device)),
        evidence,
        parts,
    )
