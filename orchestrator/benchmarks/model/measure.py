"""One rank's measurement of one case, from construction to the last step."""

import gc
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from ...executors.cuda_graphs import capture_stream, captured
from ...executors.registry import executor_of
from ...measure import gpu_busy, interpreter, nvml, nvtx
from ...measure.burn_in import burn_in
from ...measure.collective_log import compared_across_ranks
from ...measure.compilation import CompileWatch
from ...measure.heartbeat import Heartbeat, Stage
from ...measure.inputs import totals
from ...measure.loop import CLOCKS, Loop, Step, Waits, collecting
from ...measure.machine import describe_rank
from ...measure.memory import MemoryWatch, forget_memory
from ...measure.profiler import Profiler, unwritten
from ...measure.reset import OnBuilt
from ...measure.telemetry import Telemetry
from ...parallel.dtensors import own_part
from ...parallel.mesh import World
from ...parallel.strategies import layout_of, strategy_of
from ...results.case import Case
from ...results.records import RankResult
from ...results.warnings import warning
from .breakdown import PartClock, memory_and_traffic, own_ms, timing_blocks, watching_first
from .build import blaming_inputs, build_model, count_batch, input_shapes
from .check import SavedSteps, has_loss, saving_first_steps, weight_sizes
from .count_flops import count_flops, fitted_to_lengths, step_flops
from .feed import Feed
from .optimizers import optimizer_warnings
from .parallelise import parallelise
from .phases import Passes, make_step
from .table import MIN_STRAGGLER_STEPS

# The most steps without communication.
BREAKDOWN_STEPS, STRAGGLER_STEPS = 10, 5
NO_MUTED_STEPS = warning(
    "compute_unknown",
    "The steps without communication could not be run, so compute time and exposed communication "
    "are not given. A smaller batch leaves memory for them.",
)
# An emulation has no loss that would show it.
WEIGHTS_NOT_FINITE = warning(
    "weights_not_finite",
    "Some weights have become NaN or infinite. Kernels may run at another speed on such values.",
)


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
    feed: Feed
    loop: Loop
    saved: SavedSteps | None
    parts: PartClock | None
    # The breakdown of the one step before a CUDA graph was captured.
    uncaptured: dict[str, Any]
    # The step that can be run without communication. A CUDA graph is captured anew for that.
    own_step: Step | None


def measure_rank(
    case: Case,
    world: World,
    heartbeat: Heartbeat,
    on_built: OnBuilt,
    files: Path | None = None,
    fsdp_log: Path | None = None,
    windows: Path | None = None,
) -> tuple[RankResult, SavedSteps | None]:
    """The saved steps are for the check against eager, if the case has one."""
    compiler, profiler = CompileWatch(heartbeat), Profiler(case, files, world.rank, world.device)
    stream = capture_stream() if executor_of(case).captures_step else nullcontext()
    with profiler.until_out_of_memory(), stream:
        ready = _set_up(case, world, heartbeat, on_built)
        with (
            closing(ready.feed),
            ready.passes.parallel.hooks.context(),
            interpreter.watched() as interpreted,
        ):
            with _comparing(ready, world, fsdp_log) as compare_ranks:
                result = _time(ready, compiler, profiler, world, compare_ranks)
            result = _with_host_time(result, case, ready.loop, world)
            if case.duration_s:
                result = burn_in(result, case, ready.loop, world, windows, case.processes == 1)
            result = _look_closer(result, ready, profiler, world)
    return result.replace(interpreted=bool(interpreted)), ready.saved


def _comparing(
    ready: Ready, world: World, log: Path | None
) -> AbstractContextManager[Callable[[], None]]:
    if log is None or world.size == 1 or not isinstance(ready.passes.parallel.wrapper, FSDPModule):
        return nullcontext(lambda: None)
    data = strategy_of(ready.passes.case).meshes(world).data
    return compared_across_ranks(log, world.rank if data is None else int(data.mesh.min()), world)


def _time(
    ready: Ready,
    compiler: CompileWatch,
    profiler: Profiler,
    world: World,
    compare_ranks: Callable[[], None],
) -> RankResult:
    passes, loop, heartbeat, result = ready.passes, ready.loop, ready.loop.heartbeat, ready.result
    case, hooks, keeps_losses = passes.case, passes.parallel.hooks, has_loss(passes.case)
    assert case.warmup is not None and case.steps is not None
    gpu = nvml.Device(str(result.device_uuid)) if case.device == "cuda" else None
    first_step = Stopwatch(world)
    untried = not result.flops_per_step and case.phase != "generate"
    world.barrier()
    with (
        first_step.running(),
        compiler.unseen() if hooks.builds_kernels else nullcontext(),
        blaming_inputs(result.architecture, result.task if untried else None),
    ):
        losses = loop.run(Stage.FIRST_STEP, 1, keeps_losses).losses
    compare_ranks()
    if hooks.after_first_step is not None:
        hooks.after_first_step()
    if not case.emulation:
        strategy_of(case).after_first_step(world)
    # A full collection walks all of torch's objects, and would pause each rank at another step.
    gc.collect()
    gc.freeze()
    heartbeat.enter(Stage.WARM_UP)
    world.barrier()
    losses += loop.run(Stage.WARM_UP, case.warmup, keeps_losses).losses

    profiler.record_memory(False)
    compile_s = compiler.seconds
    scale = passes.scaler.scale(torch.ones((), device=world.device))
    memory = MemoryWatch(world.device)
    if nvtx.nsight_is_attached():
        # The warm-up may still be queued.
        world.barrier()
    with collecting(world.device, case.steps) as collected, nvtx.measured(world.device):
        world.align()
        began_us = gpu_busy.now_us()
        with Telemetry(gpu) as telemetry:
            window = loop.run(Stage.TIMED_STEPS, case.steps)
            # The last steps are still queued, so these are the clocks under load.
            clocks = gpu.clocks() if gpu else {}
            world.synchronize()
    # There a step's forward is not timed, and the driver's samples cannot leave it out.
    busy = gpu_busy.busy_since(gpu, began_us) if gpu and case.phase != "backward" else None
    peaks = memory.peaks()
    compare_ranks()

    loss = window.last_loss.item() if window.last_loss is not None and keeps_losses else None
    # torchao's optimizer compiles itself, and the user's own may.
    own_optimizer = case.optimizer is not None and case.optimizer_impl is None
    uses_dynamo = hooks.uses_dynamo or (None if own_optimizer else hooks.uses_dynamo)
    warnings = [*compiler.warnings(uses_dynamo, compile_s), *hooks.warnings()]
    warnings += optimizer_warnings(passes.parallel, case)
    result = ready.feed.counted(result)
    if passes.generation is not None:
        result = passes.generation.measured(result)
    if nvtx.nsight_is_attached():
        warnings.append(nvtx.ATTACHED)
    if loss is not None and not math.isfinite(loss):
        text = f"The loss is {loss}. Kernels may run at another speed on such values."
        warnings.append(warning("loss_not_finite", text))
    if case.emulation and not _are_finite(passes.parallel.module):
        warnings.append(WEIGHTS_NOT_FINITE)
    if passes.scaler.get_scale() < scale.item():
        text = "Loss scaling skipped the optimizer in some timed steps. Raise warmup."
        warnings.append(warning("optimizer_skipped", text))
    if case.device == "cpu" and not memory.resident_was_reset:
        text = "This Linux kernel cannot reset the peak of resident memory, so it covers set-up."
        warnings.append(warning("peak_covers_set_up", text))
    return result.warned(*warnings).replace(
        step_ms=window.step_ms(),
        host_ms=window.host_ms,
        wait_ms=window.wait_ms() if has_marked_waits(case) else None,
        setup_peak_bytes=max(result.setup_peak_bytes or 0, memory.earlier_peak_bytes),
        first_step_s=first_step.seconds,
        warmup_losses=[each.item() for each in losses] or None,
        final_loss=loss,
        gpu_busy_share=busy,
        executor_stats=hooks.stats() | passes.parallel.stats or None,
        **peaks | collected,
        **clocks | telemetry.metrics(),
        **compiler.metrics(hooks.uses_dynamo),
        **(ready.parts.metrics() if ready.parts else {}),
        **passes.parallel.expert_load.metrics(bool(case.emulation)),
    )


def _are_finite(module: torch.nn.Module) -> bool:
    trained = (own_part(own) for own in module.parameters() if own.requires_grad)
    return all(own.sum().isfinite() or own.isfinite().all() for own in trained)


def has_marked_waits(case: Case) -> bool:
    """Only DDP and FSDP wait at known places. Other ranks wait inside every layer, or by design."""
    executor = executor_of(case)
    return (
        strategy_of(case).has_known_waits
        and executor.uses_torch_parallelism
        and not executor.captures_step
        # The wall clock of another vendor's device would stop at every mark.
        and case.device != "accelerator"
        and case.processes > 1
        and layout_of(case).data == case.world_size
        and layout_of(case).expert == 1
    )


def _with_host_time(result: RankResult, case: Case, loop: Loop, world: World) -> RankResult:
    """Right after the timed steps, since a burn-in may end at another pace."""
    if case.device == "cuda" and not case.emulation:
        result = result.replace(launch_ms=loop.launch_ms(world))
    if case.device == "cuda" and case.phase != "backward":
        result = gpu_busy.sampled_long_enough(result, loop, world)
    return result


def _look_closer(result: RankResult, ready: Ready, profiler: Profiler, world: World) -> RankResult:
    """What takes steps of its own, after the timed ones."""
    case, loop = ready.passes.case, ready.loop
    if profiler.active:
        try:
            profile = profiler.of_steps(loop, world, ready.passes.named_parts)
            result = result.replace(profile=profile)
        except OSError as error:
            # A full disk costs the profile, and not the measurement.
            result = result.warned(unwritten(error))
    if case.breakdown:
        loop.heartbeat.enter(Stage.BREAKDOWN)
        found = ready.uncaptured or memory_and_traffic(loop.step, ready.passes, world)
        result = result.replace(**found)
    steps = min(len(result.step_ms), BREAKDOWN_STEPS if case.breakdown else STRAGGLER_STEPS)
    hidden_waits = result.wait_ms is None and steps >= MIN_STRAGGLER_STEPS
    if case.processes > 1 and ready.own_step and (case.breakdown or hidden_waits):
        # Compiled code would not call a new hook.
        parallel = ready.passes.parallel
        timed = parallel.blocks if parallel.pipeline and not parallel.hooks.uses_dynamo else ()
        with timing_blocks(timed, loop.clock) as times:
            result = result.replace(own_ms=own_ms(replace(loop, step=ready.own_step), world, steps))
        result = result.replace(block_ms=statistics.median(times) if times else None)
    alone_ms = result.own_ms if case.processes > 1 else result.step_ms
    if not (case.breakdown and alone_ms):
        return result.warned(NO_MUTED_STEPS) if case.breakdown else result
    return result.replace(compute_ms=statistics.fmean(alone_ms))


def _set_up(case: Case, world: World, heartbeat: Heartbeat, on_built: OnBuilt) -> Ready:
    building, materialising, wrapping = Stopwatch(world), Stopwatch(world), Stopwatch(world)
    world.barrier()
    heartbeat.enter(Stage.CONSTRUCTION)
    with building.running():
        model = build_model(case, world)
    on_built(model.module)
    heartbeat.tick()
    sizes = weight_sizes(model.module)
    blocks = dict(Counter(type(block).__name__ for block in model.structure.blocks))
    construction_peak_bytes = MemoryWatch(world.device).earlier_peak_bytes
    flops, warnings = count_flops(model, case)
    if flops is not None:
        model, inexact = fitted_to_lengths(model, case)
        warnings += inexact
    for key in model.ignored:
        text = f"model.{key} had no effect: {model.architecture} has no use for it in {model.task}."
        warnings.append(warning("unused_setting", text, key=f"model.{key}"))
    shapes = input_shapes(model, case)
    counts = [count_batch(model, case, batch) for batch in model.batches]
    if model.flops is None:
        forget_memory(world.device)

    heartbeat.enter(Stage.WRAPPING)
    world.barrier()
    clock = CLOCKS[case.device]
    waits = Waits(clock, heartbeat)
    with wrapping.running():
        parallel = parallelise(model, case, world, materialising.running)
        # A lone rank has nobody to wait for, and is left exactly as a bare loop would run it.
        backward: Callable[..., Any] = torch.Tensor.backward
        if has_marked_waits(case):
            waits.watch(parallel.module)
            backward = waits.backward
        passes = Passes(parallel, case, backward)
        step, saved, parts = make_step(passes, world), None, None
    uncaptured: dict[str, Any] = {}
    recaptured = None
    if captures := executor_of(case).captures_step and passes.generation is None:
        recaptured = captured(step, passes.warmed_up)
        step = watching_first(step, passes, world, uncaptured) if case.breakdown else step
        step = captured(step, passes.warmed_up)
    samples, tokens, positions, _ = totals(counts)
    feed = Feed(model, passes, counts[0].size)
    step = feed.around(step)
    if case.checked:
        step, saved = saving_first_steps(step, passes, sizes)
    # A pipeline's bubble is what its parts leave of the step.
    if (case.breakdown or parallel.pipeline) and not captures:
        parts = PartClock(passes, clock, case.steps or 0)
        step = parts.around(step)
    heartbeat.tick()

    result = describe_rank(world.rank, world.device).replace(
        construct_s=building.seconds + materialising.seconds,
        wrap_s=wrapping.seconds - materialising.seconds,
        setup_peak_bytes=construction_peak_bytes,
        parameters=sum(sizes.values()),
        blocks=blocks,
        stage_blocks=parallel.stage_blocks
        and parallel.stage_blocks[layout_of(case).stage(world.rank) :: layout_of(case).pipeline],
        stage_extra_blocks=parallel.stage_extra_blocks,
        architecture=model.architecture,
        task=model.task,
        inputs=shapes,
        samples_per_step=samples,
        tokens_per_step=tokens,
        positions_per_step=positions,
        flops_per_step=step_flops(flops, case),
    )
    loop = Loop(step, clock, waits, heartbeat, nvtx.ranges(world.device))
    result = result.warned(*parallel.warnings, *warnings)
    own_step = recaptured and feed.around(recaptured) if executor_of(case).captures_step else step
    return Ready(result, passes, feed, loop, saved, parts, uncaptured, own_step)
