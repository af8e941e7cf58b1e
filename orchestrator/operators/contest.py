"""Checks, times and checks again the variants of one operator at one shape."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..measure.compilation import cache_label
from ..plan.opschema import Timer
from ..records.case import Case
from ..records.group import Measured
from ..runtime import internals
from ..workloads.base import BACKWARD_PHASES
from ..workloads.ops.base import Operator, Unsupported
from ..workloads.ops.packages import PACKAGES
from . import sampling
from .calls import Call, CallFailed, outputs_in
from .cupti import CaptureLost
from .footprint import extra_bytes
from .gate import Gate
from .operands import Operands, is_inexact
from .rig import Rig
from .timers import Timers
from .traffic import moved_bytes

HOST_SAMPLES = 15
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
        with self._noting(self._reference.name):
            if self._case.phase in BACKWARD_PHASES:
                self._add_cotangents()
            gate = Gate(self._operator, self._reference, self._rig.device)
        doubts = list(gate.doubts())
        moved = moved_bytes(self._operator, self._reference, gate.results)
        for name in names:
            with self._noting(name), self._guarding(name):
                self._admit(name, gate)
        del gate
        clocks = self._time()
        if self._calls:
            gate = self._fresh_gate()
            for call in list(self._calls):
                with self._guarding(call.name):
                    if fault := gate.check(call)[1]:
                        self._drop(
                            call.name, "incorrect", AFTER_TIMING + fault[0].lower() + fault[1:]
                        )
        for call in self._calls:
            self._outcomes[call.name] = self._measured(call, moved, clocks, doubts)
        return [self._outcomes[name] for name in names]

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
        with self._rig.first_call(name):
            if name != call.name:
                call = Call(name, makers[name](), self._operands, self._case.phase)
            self._notes[name]["check"], fault = gate.check(call)
        if fault:
            self._drop(name, "incorrect", fault)
        else:
            self._calls.append(call)

    def _time(self) -> dict[str, Any]:
        """Starts over without any variant that fails, so that the rest have equal samples."""
        while self._calls:
            with self._guarding(None):
                return self._time_all()
        return {}

    def _time_all(self) -> dict[str, Any]:
        timers, calls, device = self._timers, self._calls, self._rig.device
        timers.samples.clear()
        for call in calls:
            sampling.warm_up(timers, call, self._case.warmup)
            self._notes[call.name]["extra"] = extra_bytes(call, device)
        if timers.settings.name in ("events", "graph"):
            self._look_for_side_streams()
        warm_ups = {call: len(timers.samples[call].host_ms) for call in calls}
        graphs = internals.compiler_counts().graphs
        sampling.sample(timers, calls, self._case.steps)
        clocks = self._rig.clocks()
        if timers.settings.name not in ("host", "wall"):
            timers.take_host_times(calls, min(HOST_SAMPLES, len(timers.samples[calls[0]].step_ms)))
        for call, count in warm_ups.items():
            del timers.samples[call].host_ms[:count], timers.samples[call].end_to_end_ms[:count]
        if internals.compiler_counts().graphs > graphs:
            self._warn_all("torch.compile was still compiling during the timed calls.")
        return clocks

    def _look_for_side_streams(self) -> None:
        try:
            self._timers.capture(self._calls, 1)
        except CaptureLost:
            self._warn_all(
                "Without CUPTI, work on other streams cannot be seen and is not counted."
            )

    def _warn_all(self, text: str) -> None:
        for call in self._calls:
            self._notes[call.name].setdefault("warnings", []).append(text)

    def _fresh_gate(self) -> Gate:
        undo = self._operands.refresh(shift=True)
        try:
            return Gate(self._operator, self._reference, self._rig.device)
        except CallFailed:
            # The inputs have a structure that moving their elements broke.
            undo()
            self._operands.refresh(shift=False)
            return Gate(self._operator, self._reference, self._rig.device)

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

    def _measured(
        self, call: Call, moved: int | None, clocks: dict[str, Any], doubts: list[str]
    ) -> Measured:
        notes, samples, case = self._notes[call.name], self._timers.samples[call], self._case
        flops = self._operator.flops and self._operator.flops.of_phase(case.phase)
        on_device, on_host = notes["extra"]
        inputs = sum(tensor.nbytes for tensor in self._operands.live)
        kernels = [
            {"name": name, "launches": count / samples.captured, "ms": total_ms / samples.captured}
            for name, (count, total_ms) in sorted(samples.kernels.items(), key=lambda kv: -kv[1][1])
        ]
        unranked = call.variant.gradients_in_forward and case.phase != "forward_backward"
        rank = replace(
            self._rig.blank,
            step_ms=samples.step_ms,
            host_ms=samples.host_ms,
            end_to_end_ms=statistics.median(samples.end_to_end_ms),
            kernels=kernels if samples.captured else None,
            extra_device_bytes=on_device,
            extra_host_bytes=on_host,
            peak_allocated_bytes=None if on_device is None else inputs + on_device,
            first_step_s=notes["seconds"],
            flops_per_step=flops or None,
            bytes_per_step=moved,
            warnings=[*doubts, *notes.get("warnings", ()), *self._doubts(call, unranked)],
            **clocks,
            **_compile_figures(notes, call.variant.compiled),
        )
        matrix_dtype = self._operator.matrix_dtype
        return Measured(
            call.name,
            "ok",
            None,
            rank,
            check=notes["check"],
            reference=None if unranked else self._reference.name,
            matrix_dtype=case.dtype if matrix_dtype == "auto" else matrix_dtype,
            dtype=case.dtype,
            cache_bytes=self._rig.cache.size_bytes,
        )

    def _doubts(self, call: Call, unranked: bool) -> Iterator[str]:
        notes, samples, settings = (
            self._notes[call.name],
            self._timers.samples,
            self._timers.settings,
        )
        if unranked:
            yield "It computes gradients in forward, so it is ranked only on forward_backward."
        if call.variant.compiled and not notes["graphs"]:
            yield "torch.compile captured no graph, so it ran eagerly."
        elif notes["recompile_limit_hits"]:
            yield "torch.compile hit its recompile limit, so part of it ran eagerly."
        elif call.variant.compiled and notes["graph_breaks"]:
            yield "Its graph breaks, so part of it ran eagerly."
        own = samples[call]
        borrowed = call.name in PACKAGES and PACKAGES[call.name].needs_gpu
        if (
            borrowed
            and own.kernels
            and own.kernels.keys() == samples[self._reference].kernels.keys()
        ):
            yield "It ran the very kernels of the reference."
        if own.side_stream and settings.name == "events":
            yield "It uses another stream, so its time includes launching and synchronising."
        if settings.target_error and not sampling.is_narrow(own.step_ms, settings.target_error):
            yield f"The time ran out before timer.target_error={settings.target_error:g} was met."


def _compile_figures(notes: dict[str, Any], asked: bool) -> dict[str, Any]:
    if not asked and not notes["graphs"]:
        return {}
    figures = {key: notes[key] for key in ("graphs", "graph_breaks", "recompiles")}
    cache = cache_label(notes["cache_hits"], notes["cache_misses"])
    return figures | {"compile_s": notes["compile_s"] or None, "compile_cache": cache}
