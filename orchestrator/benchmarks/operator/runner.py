"""Checks, times and checks again the variants of one operator at one shape."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ... import torch_internals
from ...launch.protocol import MeasuredVariant
from ...measure import interpreter, nvtx
from ...measure.compilation import cache_label
from ...measure.profiler import Profiler, unwritten
from ...results.case import Case
from ...results.records import Check, KernelTime, Profile, RankResult, Status
from ...results.warnings import Notice, warning
from ...workloads.base import BACKWARD_PHASES
from ...workloads.ops.base import Operator, Unsupported
from ...workloads.ops.packages import PACKAGES
from .calls import Call, CallFailed, Snapshot, outputs_in
from .context import OperatorContext
from .correctness import CorrectnessCheck, alike
from .cupti import CaptureLost
from .memory import extra_bytes, moved_bytes
from .operands import Operands, is_inexact
from .plan import timer_of
from .timers import Timers, is_narrow, sample, warm_up

HOST_SAMPLES = 15
KEEP = " Inputs whose values must stay can be named in `fixed`."
AFTER_TIMING = "With fresh inputs after the timing, "
ALIKE = warning("insensitive", "New inputs hardly change the result, so a cached one would pass.")


@dataclass
class Findings:
    """What is known of one variant beside its times."""

    check: Check | None = None
    sample: tuple[Tensor, ...] = ()
    interpreted: bool = False
    first_call_s: float = 0.0
    compile_s: float = 0.0
    # By the fields of CompilerCounts.
    compiler: Counter[str] = field(default_factory=Counter)
    extra_bytes: tuple[int | None, int] = (None, 0)
    profile: Profile | None = None
    warnings: list[Notice] = field(default_factory=list)


class VariantRunner:
    """A failure of the reference is raised. That of another variant becomes its outcome."""

    def __init__(self, context: OperatorContext, operator: Operator, case: Case) -> None:
        self._context, self._operator, self._case = context, operator, case
        backward = case.phase in BACKWARD_PHASES
        gradients = backward or (case.phase == "forward" and not operator.from_user)
        self._operands = Operands(operator, gradients)
        self._timers = Timers(timer_of(case), context.device, context.cache, context.heartbeat.tick)
        name, make = next(iter(operator.variants.items()))
        self._reference = Call(name, make(), self._operands, case.phase)
        self._calls: list[Call] = []
        self._outcomes: dict[str, MeasuredVariant] = {}
        self._found = defaultdict[str, Findings](Findings)

    def run(self, names: Sequence[str]) -> list[MeasuredVariant]:
        makers = self._operator.variants.values() if self._operator.from_user else ()
        self._modules = Snapshot(make().function for make in makers)
        try:
            return self._run(names)
        finally:
            self._modules.restore()

    def _run(self, names: Sequence[str]) -> list[MeasuredVariant]:
        with self._noting(self._reference.name):
            if self._case.phase in BACKWARD_PHASES:
                self._add_cotangents()
            checker = CorrectnessCheck(self._operator, self._reference, self._context.device)
        warnings, sample = list(checker.warnings()), checker.sample
        moved = moved_bytes(self._operator, self._reference, checker.results)
        for name in names:
            with self._noting(name), self._guarding(name):
                self._admit(name, checker)
        del checker
        clocks = self._time()
        self._profile()
        if self._calls and alike(sample, self._check_again()) and len(names) > 1:
            warnings.append(ALIKE)
        rank = self._context.blank.warned(*warnings).replace(bytes_per_step=moved, **clocks)
        for call in self._calls:
            untimed = self._outcome(call.name, "ok", None, rank.as_interpreted())
            self._outcomes[call.name] = (
                self._measured(call, rank) if call in self._timed else untimed
            )
        return [self._outcomes[name] for name in names]

    def _measured(self, call: Call, rank: RankResult) -> MeasuredVariant:
        """Of a variant that passed both checks."""
        found, samples, case = self._found[call.name], self._timers.samples[call], self._case
        flops = self._operator.flops and self._operator.flops.of_phase(case.phase)
        (on_device, on_host), counts = found.extra_bytes, found.compiler
        inputs = sum(tensor.nbytes for tensor in call.operands.live)
        kernels = [
            KernelTime(name=name, launches=count / samples.captured, ms=ms / samples.captured)
            for name, (count, ms) in sorted(samples.kernels.items(), key=lambda item: -item[1][1])
        ]
        unranked = call.variant.gradients_in_forward and case.phase != "forward_backward"
        rank = rank.warned(*found.warnings, *self._warnings(call, unranked)).replace(
            step_ms=samples.step_ms,
            host_ms=samples.host_ms,
            end_to_end_ms=statistics.median(samples.end_to_end_ms),
            kernels=kernels if samples.captured else None,
            profile=found.profile,
            extra_device_bytes=on_device,
            extra_host_bytes=on_host,
            peak_allocated_bytes=None if on_device is None else inputs + on_device,
            first_step_s=found.first_call_s,
            flops_per_step=flops or None,
        )
        if call.variant.compiled or counts["graphs"]:
            rank = rank.replace(
                **{key: counts[key] for key in ("graphs", "graph_breaks", "recompiles")},
                compile_s=found.compile_s or None,
                compile_cache=cache_label(counts["cache_hits"], counts["cache_misses"]),
            )
        matrix_dtype = self._operator.matrix_dtype
        return self._outcome(call.name, "ok", None, rank).replace(
            reference=None if unranked else self._reference.name,
            matrix_dtype=case.dtype if matrix_dtype == "auto" else matrix_dtype,
            cache_bytes=self._context.cache.size_bytes,
        )

    def _warnings(self, call: Call, unranked: bool) -> Iterator[Notice]:
        counts, settings = self._found[call.name].compiler, self._timers.settings
        if unranked:
            text = "The variant computes gradients in forward, so only forward_backward ranks it."
            yield warning("unranked", text)
        if call.variant.compiled and not counts["graphs"]:
            yield warning("no_graph", "torch.compile captured no graph, so it ran eagerly.")
        elif counts["recompile_limit_hits"]:
            text = "torch.compile hit its recompile limit, so part of it ran eagerly."
            yield warning("recompile_limit", text)
        elif call.variant.compiled and counts["graph_breaks"]:
            yield warning("graph_breaks", "A graph break made part of the call run eagerly.")
        own, theirs = self._timers.samples[call], self._timers.samples.get(self._reference)
        borrowed = call.name in PACKAGES and PACKAGES[call.name].needs_gpu
        if borrowed and theirs and own.kernels and own.kernels.keys() == theirs.kernels.keys():
            yield warning("same_kernels", "The variant ran the same kernels as the reference.")
        if own.side_stream and settings.name == "events":
            text = "The variant uses a side stream, so its time includes launch and sync overhead."
            yield warning("side_stream", text)
        if settings.target_error and not is_narrow(own.step_ms, settings.target_error):
            text = f"The time ran out before timer.target_error={settings.target_error:g} was met."
            yield warning("wide_interval", text)

    def _warn_all(self, notice: Notice) -> None:
        for call in self._calls:
            self._found[call.name].warnings.append(notice)

    @contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        """Adds the time and the compilation inside the block to the variant's first call."""
        found, compile_s = self._found[name], self._context.compile_s()
        found.compiler.subtract(vars(torch_internals.compiler_counts()))
        began = time.perf_counter()
        yield
        found.first_call_s += time.perf_counter() - began
        found.compile_s += self._context.compile_s() - compile_s
        found.compiler.update(vars(torch_internals.compiler_counts()))

    def _drop(self, name: str, status: Status, reason: str) -> None:
        self._calls = [call for call in self._calls if call.name != name]
        self._outcomes[name] = self._outcome(name, status, reason, self._context.blank)

    def _outcome(
        self, name: str, status: Status, why: str | None, rank: RankResult
    ) -> MeasuredVariant:
        check = self._found[name].check
        return MeasuredVariant(name, status, why, rank, check=check, dtype=self._case.dtype)

    def _check_again(self) -> tuple[Tensor, ...]:
        """Checks with fresh inputs, and returns a sample of the reference's new results."""
        undo, suspects, sample = self._operands.refresh(shift=True), list(self._calls), None
        try:
            checker = CorrectnessCheck(self._operator, self._reference, self._context.device)
        except CallFailed:
            if not self._operator.from_user:
                raise
        else:
            sample = checker.sample
            suspects = [call for call in suspects if self._fails(call, checker, last=not sample)]
        if suspects:
            # Moving the elements may have broken a structure that the variant is right to rely on.
            undo()
            self._operands.refresh(shift=False)
            checker = CorrectnessCheck(self._operator, self._reference, self._context.device)
            for call in suspects:
                self._fails(call, checker, last=True)
        return sample or checker.sample

    def _fails(self, call: Call, checker: CorrectnessCheck, last: bool) -> bool:
        """Whether it failed and has another try. Otherwise a failure drops it."""
        with self._guarding(call.name):
            checked = checker.check(call)
            if checked.violation is None:
                return False
            if not last and not alike(checked.sample, self._found[call.name].sample):
                return True
            hint = KEEP if self._operator.from_user else ""
            violation = checked.violation[0].lower() + checked.violation[1:]
            self._drop(call.name, "incorrect", AFTER_TIMING + violation + hint)
        return False

    def _add_cotangents(self) -> None:
        forward = Call(self._reference.name, self._reference.variant, self._operands, "forward")
        with forward.ready() as run:
            outputs = [output for output in outputs_in(run()) if is_inexact(output)]
        if not any(output.requires_grad for output in outputs):
            raise Unsupported(f"it has no gradient, which phase={self._case.phase} needs")
        self._operands.restore()
        self._operands.add_cotangents([output.detach() for output in outputs])

    def _admit(self, name: str, checker: CorrectnessCheck) -> None:
        call, makers = self._reference, {**self._operator.on_request, **self._operator.variants}
        with self._context.first_call(name), interpreter.watched() as interpreted:
            if name != call.name:
                call = Call(name, makers[name](), self._operands, self._case.phase)
            checked = checker.check(call)
        found = self._found[name]
        found.check, found.sample = checked.record, checked.sample
        violation = checked.violation
        if call is not self._reference and self._modules.weights_changed():
            violation = "It changes a module's weights."
        self._modules.restore()
        found.interpreted = bool(interpreted)
        if violation:
            self._drop(name, "incorrect", violation)
        else:
            self._calls.append(call)

    @property
    def _timed(self) -> list[Call]:
        return [call for call in self._calls if not self._found[call.name].interpreted]

    def _time(self) -> dict[str, Any]:
        """Starts over without any variant that fails, so that the rest have equal samples."""
        while self._timed:
            with self._guarding(None):
                return self._time_all()
        return {}

    def _time_all(self) -> dict[str, Any]:
        timers, calls, device = self._timers, self._timed, self._context.device
        timers.samples.clear()
        for call in calls:
            warm_up(timers, call, self._case.warmup)
            self._found[call.name].extra_bytes = extra_bytes(call, device)
        if timers.settings.name in ("events", "graph"):
            self._look_for_side_streams()
        warm_ups = {call: len(timers.samples[call].host_ms) for call in calls}
        graphs = torch_internals.compiler_counts().graphs
        with self._context.sampled() as clocks, nvtx.measured(device):
            sample(timers, calls, self._case.steps)
        if nvtx.nsight_is_attached():
            self._warn_all(nvtx.ATTACHED)
        if timers.settings.name not in ("host", "wall"):
            timers.take_host_times(calls, min(HOST_SAMPLES, len(timers.samples[calls[0]].step_ms)))
        for call, count in warm_ups.items():
            del timers.samples[call].host_ms[:count], timers.samples[call].end_to_end_ms[:count]
        if torch_internals.compiler_counts().graphs > graphs:
            text = "torch.compile was still compiling during the timed calls."
            self._warn_all(warning("compiled_while_timed", text))
        return clocks

    def _profile(self) -> None:
        profiler = Profiler(self._case, self._context.files, 0, self._context.device)
        for call in self._timed if profiler.active else ():

            def once(call: Call = call) -> None:
                with call.ready() as run:
                    run()

            with self._guarding(call.name):
                try:
                    self._found[call.name].profile = profiler.of_calls(call.name, once)
                except OSError as error:
                    self._warn_all(unwritten(error))

    def _look_for_side_streams(self) -> None:
        try:
            self._timers.capture(self._timed, 1)
        except CaptureLost:
            text = "Without CUPTI, work on other streams cannot be seen and is not counted."
            self._warn_all(warning("no_cupti", text))

    @contextmanager
    def _guarding(self, name: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as raised:
            error: BaseException = raised
            if isinstance(raised, CallFailed) and raised.__cause__ is not None:
                name, error = raised.call.name, raised.__cause__
            if name is None:
                raise
            self._drop(name, *self._context.explain(error))
            self._operands.restore()
