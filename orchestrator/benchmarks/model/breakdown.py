"""Where a step's time and memory go, and what it sends."""

import ctypes
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...measure.heartbeat import Stage
from ...measure.loop import Clock, Loop, Step
from ...measure.step_trace import StepTrace
from ...parallel.dtensors import own_part
from ...parallel.intercept import CollectiveCall, intercepted
from ...parallel.mesh import World
from ...parallel.strategies import layout_of
from ...results.records import CollectiveCount
from ...results.timeline import Message
from ...torch_internals import inner_tensors
from .phases import Passes, StepPart

TIMED_PARTS: dict[StepPart, str] = {
    "forward": "forward_ms", "input_backward": "backward_ms", "backward": "backward_ms",
    "optimizer": "optimizer_ms",
}  # fmt: skip
# gloo's thread holds a collective's buffer until it next gets a core, which may be after forward.
RELEASE_S = 0.02


class PartClock:
    """Marks where each part of a step begins, in the very steps that are timed."""

    def __init__(self, passes: Passes, clock: Clock, steps: int) -> None:
        self._clock = clock
        self._steps: deque[list[tuple[StepPart, Any]]] = deque(maxlen=steps)
        self._marks: list[tuple[StepPart, Any]] = []
        passes.observers.append(lambda part: self._marks.append((part, clock.mark())))

    def around(self, step: Step) -> Step:
        def run() -> Tensor | None:
            self._marks = []
            loss = step.run()
            self._steps.append(self._marks)
            self._marks = []
            return loss

        return replace(step, run=run)

    def metrics(self) -> dict[str, Any]:
        """Fields of a RankResult, over the last steps."""
        totals: dict[str, float] = {}
        for marks in self._steps:
            for (part, start), (_, end) in itertools.pairwise(marks):
                if name := TIMED_PARTS.get(part):
                    totals[name] = totals.get(name, 0.0) + self._clock.between_ms(start, end)
        return {name: total / len(self._steps) for name, total in totals.items()}


def watching_first(step: Step, passes: Passes, world: World, found: dict[str, Any]) -> Step:
    """For a step that a CUDA graph will hide: its first run puts memory and traffic in `found`.

    That is only for an emulation, where it does no harm that the step then runs several times.
    """

    def run() -> Tensor | None:
        if found:
            return step.run()
        # DDP has its final buckets from the third step on.
        step.run()
        step()
        found.update(memory_and_traffic(step, passes, world))
        return None

    return replace(step, run=run)


def memory_and_traffic(step: Step, passes: Passes, world: World) -> dict[str, Any]:
    """Fields of a RankResult, from one more step. That step's time means nothing."""
    case, calls = passes.case, Counter[tuple[Message, bool]]()
    tracker = _MemoryTracker(passes, world.device)
    trace = StepTrace(world.device) if case.emulation else None

    def observe(part: StepPart) -> None:
        if trace is not None:
            trace.begin("other" if part == "gradients" else part)
        tracker.observe(part)
        if trace is not None:
            trace.resume()

    def on_call(call: CollectiveCall) -> Any:
        done = trace and trace.issue(call)
        calls[call.message, tracker.in_a_pass] += 1
        return done

    passes.observers.append(tracker.observe)
    if step.prepare is not None:
        step.prepare()
    passes.observers[-1] = observe
    world.synchronize()
    with (
        intercepted(mute=trace is not None, on_call=on_call),
        trace.following() if trace else nullcontext(),
    ):
        step.run()
    world.synchronize()
    passes.observers.remove(observe)
    sent = Counter[tuple[Message, bool]]()
    for (own, in_a_pass), count in calls.items():
        # A pipeline sends between its passes, for each micro-batch or else for a tied weight.
        once = count % case.grad_accum if own.kind in ("send", "recv") else count * (not in_a_pass)
        sent += Counter({(own, True): once, (own, False): count - once})
    rows = counted(sent, case.emulation["ranks_per_node"] if case.emulation else None)
    parallel = passes.parallel
    timeline = trace and trace.timeline().replace(
        handed_bytes=parallel.pipeline.handed_bytes if parallel.pipeline else 0,
        blocks=tuple(parallel.stage_blocks or ()),
    )
    return {"collectives": rows, "timeline": timeline, **tracker.metrics()}


def counted(sent: Counter[tuple[Message, bool]], per_node: int | None) -> list[CollectiveCount]:
    """From how often each message is sent, and whether once a step."""
    rows: Counter[tuple[Any, ...]] = Counter()
    for (own, once), count in sent.items():
        rows[*own[:3], per_node and own.nodes(per_node), own.bytes, once] += count
    names = ("kind", "ranks", "stride", "nodes", "bytes", "once", "count")
    found: Any = [dict(zip(names, (*key, n), strict=True)) for key, n in sorted(rows.items())]
    return found


def own_ms(loop: Loop, world: World, steps: int) -> list[float] | None:
    """Some steps in which nothing is sent or waited for. They leave the weights meaningless.

    None if there is no memory for them, as beside the CUDA graph of the timed steps.
    """
    world.barrier()
    window = None
    with intercepted(mute=True), suppress(torch.OutOfMemoryError):
        loop.run(Stage.BREAKDOWN, 1)
        window = loop.run(Stage.BREAKDOWN, steps)
    world.barrier()
    return window.step_ms() if window else None


@contextmanager
def timing_blocks(blocks: Sequence[nn.Module], clock: Clock) -> Iterator[list[float]]:
    """The list gets the time of each forward of a block, if the device is idle at the end."""
    marks, times = list[Any](), list[float]()
    with ExitStack() as stack:
        for block in blocks:
            for register in (block.register_forward_pre_hook, block.register_forward_hook):
                stack.enter_context(register(lambda *_: marks.append(clock.mark())))
        yield times
    times += map(clock.between_ms, marks[::2], marks[1::2])


class _MemoryTracker:
    def __init__(self, passes: Passes, device: torch.device) -> None:
        self._passes, self._in_use = passes, _meter(device)
        self._has_threads = device.type == "cpu" and passes.case.processes > 1
        passes.parallel.reshard()
        # Under FSDP these are the shards. The module shows gathered weights in their place.
        self._weights = list(passes.parallel.module.parameters())
        self._at_rest = _storages(self._weights)
        self._part: StepPart = "other"
        self._before = self._waiting = self._most_waiting = 0
        self._gradient_bytes: int | None = None
        self._kept: list[int] = []

    @property
    def in_a_pass(self) -> bool:
        return self._part in ("forward", "input_backward", "backward")

    def observe(self, part: StepPart) -> None:
        if self._part == "forward" and self._in_use is not None:
            self._kept.append(self._beside_weights() - self._before)
        if part == "forward" and self._in_use is not None:
            self._before = self._beside_weights()
        self._waiting += (part == "forward") - (part == "backward")
        self._most_waiting, self._part = max(self._most_waiting, self._waiting), part
        if part == "gradients":
            gradients = (weight.grad for weight in self._weights if weight.grad is not None)
            self._gradient_bytes = sum(_storages(gradients).values())

    def metrics(self) -> dict[str, Any]:
        optimizer, case = self._passes.optimizer, self._passes.case
        own = optimizer.state.values() if optimizer else ()
        states = [value for state in own for value in state.values()]
        # The first micro-batch also frees what the last step left, and the last one is usual.
        # Interleaved stages take turns, each with a micro-batch for every rank.
        stages = len(self._passes.parallel.stage_blocks or ()) // layout_of(case).pipeline or 1
        usual = self._kept[::-1][:: layout_of(case).pipeline][:stages]
        known = usual and case.phase != "inference"
        return {
            "parameter_bytes": sum(self._at_rest.values()),
            "gradient_bytes": self._gradient_bytes,
            "optimizer_bytes": sum(_storages(states).values()) if optimizer else None,
            "activation_bytes": max(0, sum(usual) // stages) * self._most_waiting
            if known
            else None,
        }

    def _beside_weights(self) -> int:
        assert self._in_use is not None
        if self._has_threads:
            time.sleep(RELEASE_S)
        gathered = _storages(self._passes.parallel.module.parameters())
        return self._in_use() - sum(n for key, n in gathered.items() if key not in self._at_rest)


def _storages(values: Iterable[Any]) -> dict[int, int]:
    """The bytes at each address, so that views of one buffer count once."""
    tensors = (own_part(value) for value in values if isinstance(value, Tensor))
    dense = (t._values() if t.is_sparse else t for own in tensors for t in inner_tensors(own))
    return {s.data_ptr(): s.nbytes() for s in (tensor.untyped_storage() for tensor in dense)}


class _HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def _meter(device: torch.device) -> Callable[[], int] | None:
    """Reads the bytes in use: of torch's allocator on a GPU, and of the C heap on the CPU."""
    if device.type == "cuda":
        return lambda: torch.cuda.memory_allocated(device)
    info = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if info is None:
        return None
    info.restype = _HeapInfo

    def in_use() -> int:
        sizes = info().sizes
        mapped, in_arenas = sizes[4], sizes[7]
        return mapped + in_arenas

    # torch may bring an allocator of its own, as it does on Arm.
    before, probe = in_use(), torch.empty(2**22, dtype=torch.uint8)
    return in_use if in_use() - before >= probe.nbytes // 2 else None
