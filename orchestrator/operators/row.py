"""Puts together what was found about a variant that passed both checks."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..measure.compilation import cache_label
from ..plan.opschema import Timer
from ..records.case import Case
from ..records.group import Measured
from ..workloads.ops.base import Operator
from ..workloads.ops.packages import PACKAGES
from . import sampling
from .calls import Call
from .rig import Rig
from .timers import Samples


@dataclass(frozen=True)
class Row:
    call: Call
    reference: Call
    notes: Mapping[str, Any]
    samples: Mapping[Call, Samples]
    settings: Timer

    def measured(
        self,
        rig: Rig,
        operator: Operator,
        case: Case,
        moved: int | None,
        clocks: dict[str, Any],
        doubts: list[str],
    ) -> Measured:
        call, notes, samples = self.call, self.notes, self.samples[self.call]
        flops = operator.flops and operator.flops.of_phase(case.phase)
        on_device, on_host = notes["extra"]
        inputs = sum(tensor.nbytes for tensor in call.operands.live)
        kernels = [
            {"name": name, "launches": count / samples.captured, "ms": total_ms / samples.captured}
            for name, (count, total_ms) in sorted(samples.kernels.items(), key=lambda kv: -kv[1][1])
        ]
        unranked = call.variant.gradients_in_forward and case.phase != "forward_backward"
        rank = replace(
            rig.blank,
            step_ms=samples.step_ms,
            host_ms=samples.host_ms,
            end_to_end_ms=statistics.median(samples.end_to_end_ms),
            kernels=kernels if samples.captured else None,
            profile=notes.get("profile"),
            extra_device_bytes=on_device,
            extra_host_bytes=on_host,
            peak_allocated_bytes=None if on_device is None else inputs + on_device,
            first_step_s=notes["seconds"],
            flops_per_step=flops or None,
            bytes_per_step=moved,
            warnings=[*doubts, *notes.get("warnings", ()), *self._doubts(unranked)],
            **clocks,
            **_compile_figures(notes, call.variant.compiled),
        )
        matrix_dtype = operator.matrix_dtype
        return Measured(
            call.name,
            "ok",
            None,
            rank,
            check=notes["check"],
            reference=None if unranked else self.reference.name,
            matrix_dtype=case.dtype if matrix_dtype == "auto" else matrix_dtype,
            dtype=case.dtype,
            cache_bytes=rig.cache.size_bytes,
        )

    def _doubts(self, unranked: bool) -> Iterator[str]:
        call, notes, samples, settings = self.call, self.notes, self.samples, self.settings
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
        theirs = samples.get(self.reference)
        if borrowed and theirs and own.kernels and own.kernels.keys() == theirs.kernels.keys():
            yield "It ran the very kernels of the reference."
        if own.side_stream and settings.name == "events":
            yield "It uses another stream, so its time includes launching and synchronising."
        if settings.target_error and not sampling.is_narrow(own.step_ms, settings.target_error):
            yield f"The time ran out before timer.target_error={settings.target_error:g} was met."


def _compile_figures(notes: Mapping[str, Any], asked: bool) -> dict[str, Any]:
    if not asked and not notes["graphs"]:
        return {}
    figures = {key: notes[key] for key in ("graphs", "graph_breaks", "recompiles")}
    cache = cache_label(notes["cache_hits"], notes["cache_misses"])
    return figures | {"compile_s": notes["compile_s"] or None, "compile_cache": cache}
