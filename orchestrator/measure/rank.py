"""One rank's measurement of one case, from construction to the last step."""

import gc
import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..launch.beacon import Beacon, Stage
from ..records.case import Case
from ..records.result import RankResult
from ..runtime.build import build_model
from ..runtime.parallel import parallelise
from ..runtime.phases import Passes, make_step
from ..runtime.world import World
from . import nvml
from .clock import clock_for
from .compilation import CompileWatch
from .loop import Loop
from .memory import MemoryWatch, forget_memory
from .probe import describe_device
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


def measure_rank(
    case: Case, world: World, beacon: Beacon, on_built: Callable[[torch.nn.Module], None]
) -> RankResult:
    assert case.warmup is not None and case.steps is not None
    compiler = CompileWatch(beacon)
    result, passes, loop = _set_up(case, world, beacon, on_built)
    cuda = world.device.type == "cuda"
    gpu = nvml.Device(str(result.device_uuid)) if cuda else None

    first_step = Stopwatch(world)
    world.barrier()
    with first_step.running():
        loop.run(Stage.FIRST_STEP, 1)
    # A full collection walks all of torch's objects, and would pause each rank at another step.
    gc.collect()
    gc.freeze()
    beacon.enter(Stage.WARM_UP)
    world.barrier()
    loop.run(Stage.WARM_UP, case.warmup)

    compile_s = compiler.seconds
    scale = passes.scaler.scale(torch.ones((), device=world.device))
    memory = MemoryWatch(world.device)
    world.align()
    window = loop.run(Stage.TIMED_STEPS, case.steps)
    # The last steps are still queued, so these are the clocks under load.
    clocks = gpu.clocks() if gpu else {}
    world.synchronize()
    peaks = memory.peaks()

    has_loss = case.workload_args.get("part", "loss") == "loss"
    loss = None if window.last_loss is None or not has_loss else window.last_loss.item()
    warnings = [*result.warnings, *compiler.warnings(case.executor == "compile", compile_s)]
    warnings += passes.parallel.executor.warnings()
    if loss is not None and not math.isfinite(loss):
        warnings.append(f"The loss is {loss}. Kernels may run at another speed on such values.")
    if passes.scaler.get_scale() < scale.item():
        warnings.append(
            "Loss scaling skipped the optimizer in some timed steps. Raise warmup to let it settle."
        )
    if not cuda and not memory.resident_was_reset:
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
        final_loss=loss,
        warnings=warnings,
        **clocks,
        **compiler.figures(case.executor == "compile"),
        launch_ms=loop.launch_ms(world) if cuda else None,
    )


def _set_up(
    case: Case, world: World, beacon: Beacon, on_built: Callable[[torch.nn.Module], None]
) -> tuple[RankResult, Passes, Loop]:
    building, materialising, wrapping = Stopwatch(world), Stopwatch(world), Stopwatch(world)
    world.barrier()
    beacon.enter(Stage.CONSTRUCTION)
    with building.running():
        model = build_model(case, world)
    on_built(model.module)
    beacon.tick()
    parameters = sum(parameter.numel() for parameter in model.module.parameters())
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
    clock = clock_for(world.device)
    waits = Waits(clock, beacon)
    with wrapping.running():
        parallel = parallelise(model, case, world, materialising.running)
        # A lone rank has nobody to wait for, and is left exactly as a bare loop would run it.
        backward: Callable[..., Any] = torch.Tensor.backward
        if has_marked_waits(case):
            waits.watch(parallel.module)
            backward = waits.backward
        passes = Passes(parallel, case, backward)
        step = make_step(passes, world)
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
        parameters=parameters,
        blocks=blocks,
        samples_per_step=samples,
        tokens_per_step=samples * model.seq_len if samples and model.seq_len else None,
        flops_per_step=step_flops(found.flops, case),
        warnings=[*parallel.warnings, *found.warnings],
    )
    return result, passes, Loop(step, clock, waits, beacon)
