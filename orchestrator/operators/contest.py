"""Checks, times and checks again the variants of one operator at one shape."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..measure import interpreter, marks, profiling
from ..plan.opschema import Timer
from ..records.case import Case
from ..records.group import ALIKE, Measured
from ..runtime import internals
from ..workloads.base import BACKWARD_PHASES
from ..workloads.ops.base import Operator, Unsupported
from . import sampling
from .calls import Call, CallFailed, outputs_in
from .cupti import CaptureLost
from .footprint import extra_bytes
from .gate import Gate, alike
from .operands import Operands, is_inexact
from .rig import Rig
from .row import Row
from .timers import Timers
from .traffic import moved_bytes
from .weights import preserved

HOST_SAMPLES = 15
KEEP = " Inputs whose values must stay can be named in `fixed`."
AFTER_TIMING = "With fresh inputs after the timing, "


class Contest:
    """A failure of the reference is raised. That of another variant becomes its outcome."""

    def __init__(self, rig: Rig, operator: Operator, case: Case) -> None:
        self._rig, self._operator, self._case = rig, operator, case
        backward = case.phase in BACKWARD_PHASES
        gradients = backward or (case.phase == "forward" and not operator.from_user)
        self._operands = Operands(operator, gradients)
        self._timers = Timers(Timer(**case.timer or {}), rig.device, rig.cache, rig.beacon.tick)
        name, make = next(iter(operator.variants.items()))
        self._reference = Call(name, make(), self._operands, case.phase)
        self._calls: list[Call] = []
        self._outcomes: dict[str, Measured] = {}
        self._notes: dict[str, dict[str, Any]] = {}

    def run(self, names: Sequence[str]) -> list[Measured]:
        makers = self._operator.variants.values() if self._operator.from_user else ()
        with preserved([make().function for make in makers]) as self._modules:
            return self._run(names)

    def _run(self, names: Sequence[str]) -> list[Measured]:
        with self._noting(self._reference.name):
            if self._case.phase in BACKWARD_PHASES:
                self._add_cotangents()
            gate = Gate(self._operator, self._reference, self._rig.device)
        doubts, sample = list(gate.doubts()), gate.sample
        moved = moved_bytes(self._operator, self._reference, gate.results)
        for name in names:
            with self._noting(name), self._guarding(name):
                self._admit(name, gate)
        del gate
        clocks = self._time()
        self._profile()
        if self._calls and alike(sample, self._check_again()) and len(names) > 1:
            doubts.append(ALIKE)
        for call in self._calls:
            notes, timers = self._notes[call.name], self._timers
            if call not in self._timed:
                rank = replace(self._rig.blank, warnings=doubts).as_interpreted()
                self._outcomes[call.name] = Measured(
                    call.name, "ok", None, rank, check=notes["check"], dtype=self._case.dtype
                )
                continue
            row = Row(call, self._reference, notes, timers.samples, timers.settings)
            self._outcomes[call.name] = row.measured(
                self._rig, self._operator, self._case, moved, clocks, doubts
            )
        return [self._outcomes[name] for name in names]

    def _check_again(self) -> tuple[Tensor, ...]:
        """Checks with fresh inputs, and returns a sample of the reference's new results."""
        undo, suspects, sample = self._operands.refresh(shift=True), list(self._calls), None
        try:
            gate = Gate(self._operator, self._reference, self._rig.device)
        except CallFailed:
            if not self._operator.from_user:
                raise
        else:
            sample = gate.sample
            suspects = [call for call in suspects if self._fails(call, gate, last=not sample)]
        if suspects:
            # Moving the elements may have broken a structure that the variant is right to rely on.
            undo()
            self._operands.refresh(shift=False)
            gate = Gate(self._operator, self._reference, self._rig.device)
            for call in suspects:
                self._fails(call, gate, last=True)
        return sample or gate.sample

    def _fails(self, call: Call, gate: Gate, last: bool) -> bool:
        """Whether it failed and has another try. Otherwise a failure drops it."""
        with self._guarding(call.name):
            checked = gate.check(call)
            if checked.fault is None:
                return False
            if not last and not alike(checked.sample, self._notes[call.name]["sample"]):
                return True
            hint = KEEP if self._operator.from_user else ""
            fault = checked.fault[0].lower() + checked.fault[1:]
            self._drop(call.name, "incorrect", AFTER_TIMING + fault + hint)
        return False

    def _add_cotangents(self) -> None:
        forward = Call(self._reference.name, self._reference.variant, self._operands, "forward")
        with forward.ready() as run:
            outputs = [output for output in outputs_in(run()) if is_inexact(output)]
        if not any(output.requires_grad for output in outputs):
            raise Unsupported(f"it has no gradient, which phase={self._case.phase} needs")
        self._operands.restore()
        self._operands.add_cotangents([output.detach() for output in outputs])

    def _admit(self, name: str, gate: Gate) -> None:
        call, makers = self._reference, {**self._operator.on_request, **self._operator.variants}
        with self._rig.first_call(name), interpreter.watched() as interpreted:
            if name != call.name:
                call = Call(name, makers[name](), self._operands, self._case.phase)
            checked = gate.check(call)
        self._notes[name] |= {"check": checked.record, "sample": checked.sample}
        fault = checked.fault
        if call is not self._reference and self._modules.weights_changed():
            fault = "It changes a module's weights."
        self._modules.restore()
        self._notes[name]["interpreted"] = interpreted.launches > 0
        if fault:
            self._drop(name, "incorrect", fault)
        else:
            self._calls.append(call)

    @property
    def _timed(self) -> list[Call]:
        return [call for call in self._calls if not self._notes[call.name]["interpreted"]]

    def _time(self) -> dict[str, Any]:
        """Starts over without any variant that fails, so that the rest have equal samples."""
        while self._timed:
            with self._guarding(None):
                return self._time_all()
        return {}

    def _time_all(self) -> dict[str, Any]:
        timers, calls, device = self._timers, self._timed, self._rig.device
        timers.samples.clear()
        for call in calls:
            sampling.warm_up(timers, call, self._case.warmup)
            self._notes[call.name]["extra"] = extra_bytes(call, device)
        if timers.settings.name in ("events", "graph"):
            self._look_for_side_streams()
        warm_ups = {call: len(timers.samples[call].host_ms) for call in calls}
        graphs = internals.compiler_counts().graphs
        with marks.measured(device):
            sampling.sample(timers, calls, self._case.steps)
        if marks.nsight_is_attached():
            self._warn_all(marks.ATTACHED)
        clocks = self._rig.clocks()
        if timers.settings.name not in ("host", "wall"):
            timers.take_host_times(calls, min(HOST_SAMPLES, len(timers.samples[calls[0]].step_ms)))
        for call, count in warm_ups.items():
            del timers.samples[call].host_ms[:count], timers.samples[call].end_to_end_ms[:count]
        if internals.compiler_counts().graphs > graphs:
            self._warn_all("torch.compile was still compiling during the timed calls.")
        return clocks

    def _profile(self) -> None:
        profiler = profiling.Profiler(self._case, self._rig.files, 0, self._rig.device)
        for call in self._timed if profiler.active else ():

            def once(call: Call = call) -> None:
                with call.ready() as run:
                    run()

            with self._guarding(call.name):
                try:
                    self._notes[call.name]["profile"] = profiler.of_calls(call.name, once)
                except OSError as error:
                    self._warn_all(profiling.unwritten(error))

    def _look_for_side_streams(self) -> None:
        try:
            self._timers.capture(self._timed, 1)
        except CaptureLost:
            self._warn_all(
                "Without CUPTI, work on other streams cannot be seen and is not counted."
            )

    def _warn_all(self, text: str) -> None:
        for call in self._calls:
            self._notes[call.name].setdefault("warnings", []).append(text)

    @contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        """Adds the time and the compilation inside the block to the variant's first call."""
        notes = self._notes.setdefault(name, {})
        before, compile_s = internals.compiler_counts(), self._rig.compile_s()
        began = time.perf_counter()
        yield
        after = internals.compiler_counts()
        changes = {key: value - vars(before)[key] for key, value in vars(after).items()}
        changes |= {
            "seconds": time.perf_counter() - began,
            "compile_s": self._rig.compile_s() - compile_s,
        }
        for key, change in changes.items():
            notes[key] = notes.get(key, 0) + change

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
            self._drop(name, *self._rig.explain(error))
            self._operands.restore()

    def _drop(self, name: str, status: Any, reason: str) -> None:
        self._calls = [call for call in self._calls if call.name != name]
        check = self._notes[name].get("check") or None
        self._outcomes[name] = Measured(
            name, status, reason, self._rig.blank, check=check, dtype=self._case.dtype
        )
