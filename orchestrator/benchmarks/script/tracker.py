"""Follows one rank of a training script: finds its steps, and times those after the warm-up."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from ... import torch_internals
from ...measure import gpu_busy, nvml
from ...measure.compilation import CompileWatch
from ...measure.heartbeat import Heartbeat, Stage
from ...measure.inputs import BatchCount, totals
from ...measure.machine import describe_rank
from ...measure.memory import MemoryWatch
from ...measure.telemetry import Reading, Telemetry
from ...results.records import RankResult
from ...results.warnings import warning
from ...workloads.base import WorkloadError
from .batches import StepBatches
from .merge import CountedStep, RankLog
from .step_flops import StepCounter
from .timeline import LoopPart, Sampler, StepRow, Timeline

# Another optimizer takes over if it has stepped this often while the first has not.
TAKE_OVER = 10
# The warm-up steps whose FLOPs are counted.
COUNTED_STEPS = 4
_WITHIN_A_STEP = {LoopPart.OPTIMIZER, LoopPart.BACKWARD}
MEMORY_EVERY_S = 0.04
# The rows that a whole job keeps, and the limits for one rank.
JOB_ROWS, FEWEST_ROWS, MOST_ROWS = 200_000, 500, 10_000


class CudaMarker(NamedTuple):
    """On the stream that trains, also while a prefetcher makes another one current."""

    stream: torch.cuda.Stream
    # Events that have been read. To make and destroy one costs more than to record it.
    spare: list[torch.cuda.Event]

    def mark(self) -> torch.cuda.Event:
        event = self.spare.pop() if self.spare else torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def passed(self, mark: torch.cuda.Event) -> bool:
        return mark.query()

    def between_ms(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        self.spare.append(start)
        return start.elapsed_time(end)


class _Frame(NamedTuple):
    part: LoopPart
    optimizer: Optimizer | None = None
    # Whether the calls inside it are left alone.
    busy: bool = True
    # Of an optimizer's step, whose hooks do not tell when it raises.
    caller: FrameType | None = None


class Tracker:
    """A step ends when the script's first optimizer has stepped. `on_step` is then called.

    It is also called once after a `fault` in the measuring.
    """

    def __init__(
        self,
        warmup: int,
        steps: int | None,
        heartbeat: Heartbeat,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.place(int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
        self.warmup, self.steps, self.heartbeat = warmup, steps, heartbeat
        # The steps that have ended, the first one included.
        self.taken, self.busy, self.device = 0, False, torch.device("cpu")
        self._on_gpu = False
        self.fault: Exception | None = None
        self.counted: list[CountedStep] = []
        self._on_step, self._thread = on_step, threading.get_ident()
        self._frames = [_Frame(LoopPart.OTHER, busy=False)]
        self._timeline: Timeline | None = None
        self._facts, self._batches = StepRow(), StepBatches()
        self._leading: int | None = None
        self._rivals, self._updated, self._merged = dict[int, int](), False, False
        self._weighted: Callable[[], nn.Module | None] = lambda: None
        self._seen: set[LoopPart] = set()
        self._counter: StepCounter | None = None
        self._compiler, self._compiled_before_s = CompileWatch(heartbeat), 0.0
        self._memory: MemoryWatch | None = None
        self._process, self._memory_read_at = psutil.Process(), 0.0
        self._began, self._first_began = time.perf_counter(), 0.0
        self._result, self._timed_since_us = RankResult(rank=self.rank), 0
        self._gpu: nvml.Device | None = None
        self._telemetry, self._sampling = Telemetry(None), ExitStack()
        # As of the last step's end, so that what a script does after its training stays out.
        self._reading = Reading()

    @property
    def timed(self) -> int:
        """The steps after the warm-up. It is negative until that is over."""
        return self.taken - 1 - self.warmup

    def listens(self) -> bool:
        # On a GPU, backward has a thread of its own. Other threads do not hold up the loop.
        own = threading.get_ident() == self._thread
        if not self._thread or not (own or torch_internals.in_backward()):
            return False
        return not self._on_gpu or not torch.cuda.is_current_stream_capturing()

    def stop_listening(self) -> None:
        self._thread, self.busy = 0, True
        self._sampling.close()
        self._stop_counting()

    def give_up(self, error: Exception) -> None:
        """The script goes on, unmeasured, unless `on_step` stops it."""
        self.stop_listening()
        self.fault = error
        traceback.print_exception(error)
        self._on_step()

    def enter(self, part: LoopPart) -> bool:
        self._push(_Frame(part))
        return True

    def forward(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> bool:
        # A transform before the model, or a loss after it, has no weights and no batch of its own.
        weighted = module is self._weighted() or next(module.parameters(), None) is not None
        trains, self._weighted = (
            torch.is_grad_enabled(),
            ref(module) if weighted else self._weighted,
        )
        if weighted and trains:
            if not self._first_began:
                self._first_began = time.perf_counter()
                self.heartbeat.enter(Stage.FIRST_STEP)
            self._batches.add(module, args, kwargs)
            self._seen.add(LoopPart.FORWARD)
            # Ranks differ in how often they load, save and evaluate, but not in this.
            self.heartbeat.pass_milestone()
        elif weighted:
            self._facts.inferences += 1
            self._facts.evaluations += not module.training
        if self._counter is not None and (weighted or trains):
            self._counter.start(trains)
        return self.enter(LoopPart.FORWARD)

    def backward(self, builds_graph: bool) -> bool:
        """Lightning's manual optimisation calls it inside DDP's forward."""
        if torch_internals.in_backward() or self._frames[-1].part == LoopPart.BACKWARD:
            return False
        self._batches.backwards += 1
        self._seen.add(LoopPart.BACKWARD)
        self.heartbeat.pass_milestone()
        if self._counter is not None:
            # It would take a backward that builds a graph for a checkpoint's recomputation.
            self._counter.start(may_recompute=not builds_graph)
        return self.enter(LoopPart.BACKWARD)

    def wait_for_gradients(self) -> None:
        """The rest of the present backward is a wait."""
        if self._frames[-1].part == LoopPart.BACKWARD and self._timeline is not None:
            self._timeline.switch(LoopPart.WAIT)
            self._frames[-1] = self._frames[-1]._replace(part=LoopPart.WAIT)

    def save(self) -> bool:
        self._facts.saves += 1
        return self.enter(LoopPart.OTHER)

    def update(self, optimizer: Optimizer, caller: FrameType | None = None) -> bool:
        """An optimizer's closure may call forward and backward, so this part is not `busy`."""
        self._drop_failed_update()
        if not torch_internals.in_backward():
            self._stop_counting()
        # Without a caller it is the loss scaler's, which may skip the optimizer.
        self._updated = caller is not None
        self._seen.add(LoopPart.OPTIMIZER)
        self._push(_Frame(LoopPart.OPTIMIZER, optimizer, busy=False, caller=caller))
        return True

    def before_optimizer(self, optimizer: Optimizer, caller: FrameType) -> None:
        self.update(optimizer, caller)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._frames[-1].optimizer is optimizer and self._frames[-1].caller is not None:
            self.leave(True)

    def leave(self, returned: bool) -> None:
        if not returned:
            self._drop_failed_update()
        frame, outer = self._frames.pop(), self._frames[-1]
        self.busy, optimizer = outer.busy, frame.optimizer if returned else None
        if optimizer is not None and self._leads(optimizer):
            self._end_step(optimizer)
        elif self._timeline is not None and outer.part != frame.part:
            self._timeline.switch(outer.part)
        if self._counter is not None and not torch_internals.in_backward():
            if outer.part == LoopPart.OPTIMIZER:
                self._counter.stop()
            elif outer.part == LoopPart.FORWARD and frame.part != LoopPart.WAIT:
                self._counter.start()
            elif outer.part == LoopPart.OTHER:
                self._counter.after_pass()

    def count_next_step(self) -> None:
        self._counter = StepCounter()

    def log(self) -> RankLog:
        """What has been read so far. Another thread may call this."""
        log = self._sampler.log
        steps = type(log)(log.limit, list(log.rows), log.count, log.spacing, dict(log.dropped))
        compiled = self._compiler.warnings(None, self._compiled_before_s)
        result = self._result.replace(rank=self.rank, **self._compiler.metrics(None)).warned(
            *compiled
        )
        if self._memory is not None:
            result = result.replace(**self._memory.peaks())
        if self._gpu is not None:
            result = result.replace(**self._reading.power(), **self._reading.health())
        return RankLog(result, steps, sorted(self._seen), list(self.counted))

    def settle(self) -> None:
        """Waits for the device, so that all steps so far are in the log."""
        if self._on_gpu:
            torch.cuda.synchronize(self.device)
        self.read()

    def read(self) -> None:
        """Puts the steps that the device has finished into the log."""
        if self._timeline is not None:
            self._timeline.read()

    def _push(self, frame: _Frame) -> None:
        if self._timeline is not None and frame.part != self._frames[-1].part:
            self._timeline.switch(frame.part)
        self._frames.append(frame)
        self.busy = frame.busy
        self.heartbeat.tick()

    def _leads(self, optimizer: Optimizer) -> bool:
        """An optimizer is known by its first weight, since a script may replace it."""
        if any(frame.part in _WITHIN_A_STEP for frame in self._frames):
            return False
        own = id(next((w for group in optimizer.param_groups for w in group["params"]), None))
        self._rivals[own] = self._rivals.get(own, 0) + 1
        self._merged = self._leading not in (None, own) and self._rivals[own] >= TAKE_OVER
        if self._leading in (None, own) or self._merged:
            self._leading, self._rivals = own, {}
        return self._leading == own

    def _end_step(self, optimizer: Optimizer) -> None:
        self.taken += 1
        facts, batches, timed, part = self._facts, self._batches, self.timed, self._frames[-1].part
        facts.number, facts.skipped, counts = timed, not self._updated, batches.counts()
        facts.evaluations += batches.evaluations()
        self._facts, self._batches, self._updated = StepRow(), StepBatches(), False
        if self._timeline is not None:
            facts.memory_bytes = self._memory_now()
            # The steps that a new optimizer took before it was followed are not one step.
            self._timeline.switch(
                part, (lambda _: None) if self._merged else partial(self._file, facts, counts)
            )
        if self._counter is not None:
            size = totals([count._replace(tokens=None) for count in counts])[-1]
            self.counted.append(self._counter.result(size, facts.inferences))
            self._counter = None
        if self.taken == 1:
            self._after_first_step(optimizer, batches)
        # Under the counter, compiled code would run eagerly and might give other losses.
        if (
            timed < 0
            and self.taken <= COUNTED_STEPS
            and not torch_internals.compiler_counts().graphs
        ):
            self.count_next_step()
        if self._timeline is not None:
            self._reading = self._telemetry.reading
        if timed == 0:
            self.settle()
            self._memory, self._compiled_before_s = MemoryWatch(self.device), self._compiler.seconds
            on_gpu, self._timed_since_us = self._on_gpu, gpu_busy.now_us()
            self._gpu = nvml.Device(str(self._result.device_uuid)) if on_gpu else None
            self._telemetry = self._sampling.enter_context(Telemetry(self._gpu))
            self._timeline = Timeline(
                CudaMarker(torch.cuda.current_stream(self.device), []) if on_gpu else None, part
            )
        elif timed == self.steps:
            self.settle()
            self._sampling.close()
            self._reading = self._telemetry.reading
            if self._gpu is not None:
                busy = gpu_busy.busy_since(self._gpu, self._timed_since_us)
                self._result = self._result.replace(gpu_busy_share=busy)
            self._result, self._memory, self._timeline = self.log().result, None, None
        if self.steps is None or timed < self.steps:
            self.heartbeat.enter(
                *((Stage.WARM_UP, self.taken) if timed < 0 else (Stage.TIMED_STEPS, timed + 1))
            )
        self._on_step()

    def _after_first_step(self, optimizer: Optimizer, batches: StepBatches) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self.device = weights[0].device
        if (
            self.device.type == "cpu"
            and torch.cuda.is_initialized()
            and torch.cuda.memory_allocated()
        ):
            # The optimizer is offloaded.
            self.device = torch.device("cuda", torch.cuda.current_device())
        if self.device.type not in ("cpu", "cuda"):
            raise WorkloadError(
                f"The script trains on {self.device}, and only CUDA and CPU are timed."
            )
        self._on_gpu = self.device.type == "cuda"
        self.settle()
        first_began = self._first_began or self._began
        self._result = describe_rank(self.rank, self.device).replace(
            construct_s=first_began - self._began,
            first_step_s=time.perf_counter() - first_began,
            parameters=torch_internals.whole_parameters(batches.calls),
        )
        if self.size > 1 and not torch.distributed.is_initialized():
            text = "The script has no process group, so each rank trained by itself."
            self._result = self._result.warned(warning("not_distributed", text))

    def _memory_now(self) -> int | None:
        if (now := time.monotonic()) - self._memory_read_at < MEMORY_EVERY_S:
            return None
        self._memory_read_at = now
        if self.device.type == "cpu":
            return self._process.memory_info().rss
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return stats["allocated_bytes"]["all"]["current"]

    def _file(self, facts: StepRow, batches: list[BatchCount], times: StepRow) -> None:
        facts.parts_ms, facts.host_ms = times.parts_ms, times.host_ms
        facts.starved_ms = times.starved_ms
        facts.samples, facts.tokens, facts.positions, facts.size = totals(batches)
        self._sampler.add(facts)

    def place(self, rank: int, size: int) -> None:
        """Before the warm-up is over."""
        self.rank, self.size = rank, size
        self._sampler = Sampler(max(FEWEST_ROWS, min(MOST_ROWS, JOB_ROWS // size)))

    def load(self, batch: bool) -> bool:
        """A loader starts an epoch, or gives a batch."""
        self._drop_failed_update()
        self._stop_counting()
        if batch:
            self._batches.loads += 1
            self._seen.add(LoopPart.INPUT)
        return self.enter(LoopPart.INPUT)

    def wait(self) -> bool:
        return self.size > 1 and self.enter(LoopPart.WAIT)

    def keep_peaks(self) -> bool:
        if self._memory is not None:
            self._memory.keep()
        return False

    def _stop_counting(self) -> None:
        if self._counter is not None:
            self._counter.stop()

    def _drop_failed_update(self) -> None:
        """The script may have caught an error from inside an optimizer's step."""
        while (caller := self._frames[-1].caller) is not None:
            if any(own is caller for own, _ in traceback.walk_stack(sys._getframe())):
                return
            self._frames.pop()
            self.busy = self._frames[-1].busy
