"""The records of a group of operator cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

from ..records.case import Case
from ..records.group import Group, Measured
from ..records.result import Result, Summary
from .intervals import median_interval
from .peaks import peak_gb_per_s, peak_tflops
from .spread import spread

DRIFT, SLOW_CLOCK = 0.10, 0.9
_COPIED = (
    "end_to_end_ms", "extra_device_bytes", "extra_host_bytes", "peak_allocated_bytes",
    "flops_per_step", "bytes_per_step", "first_step_s", "compile_s", "compile_cache", "graphs",
    "graph_breaks", "recompiles",
)  # fmt: skip


@dataclass(frozen=True)
class Context:
    """What all records of a run share. The peaks are the user's own, if given."""

    started_at: str
    environment: dict[str, Any]
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None


def results_of(group: Group, measured: Sequence[Measured], context: Context) -> list[Result]:
    ranked = {m.variant: float(numpy.median(m.rank.step_ms)) for m in measured if m.reference}
    dtype = next((m.dtype for m in measured if m.dtype), group.case.dtype)
    results = []
    for one in measured:
        case, summary, warnings = group.case_of(one.variant), Summary(), []
        case = replace(case, dtype=dtype)
        if one.rank.interpreted:
            warnings = one.rank.warnings
        elif one.status == "ok":
            summary = _summary(case, one, ranked, context)
            warnings = [*one.rank.warnings, *_doubts(case, one, summary)]
        results.append(
            Result(
                id=case.id,
                status=one.status,
                reason=one.reason,
                failed_rank=None if one.status in ("ok", "skipped") else 0,
                shared_device=False,
                interpreted=one.rank.interpreted,
                started_at=context.started_at,
                case=case,
                ranks=[one.rank],
                summary=summary,
                check=one.check,
                warnings=warnings,
                environment=context.environment,
            )
        )
    return results


def _summary(case: Case, one: Measured, ranked: Mapping[Any, float], context: Context) -> Summary:
    rank, timer = one.rank, case.timer or {}
    low, high = median_interval(rank.step_ms) or (None, None)
    summary = Summary(
        **spread(rank.step_ms),
        step_ms_median_low=low,
        step_ms_median_high=high,
        host_ms_median=float(numpy.median(rank.host_ms)),
        pace_rank=0,
        **{name: getattr(rank, name) for name in _COPIED},
    )
    median_ms = summary.step_ms_median
    if not median_ms:
        return summary
    if reference_ms := ranked.get(one.reference):
        summary = replace(summary, reference=one.reference, speedup=reference_ms / median_ms)
    # A filter or the host timer leaves part of the work out of the time, so no rate follows.
    if timer.get("kernels") or (timer["name"] == "host" and case.device != "cpu"):
        return summary
    tflops = rank.flops_per_step and rank.flops_per_step / median_ms / 1e9
    gb_per_s = rank.bytes_per_step and rank.bytes_per_step / median_ms / 1e6
    device = rank.device_name if case.device == "cuda" else None
    vector = "float64" if case.dtype in ("float64", "complex128") else "float32"
    tf32 = one.matrix_dtype is not None and case.precision == "tf32"
    top_tflops = context.peak_tflops or peak_tflops(device, one.matrix_dtype or vector, tf32)
    top_gb_per_s = context.peak_gb_per_s or peak_gb_per_s(device)
    shares = [
        rate / top for rate, top in ((tflops, top_tflops), (gb_per_s, top_gb_per_s)) if rate and top
    ]
    # Without the peak that bounds a product, the share of the other one would mislead.
    bounded = (
        (top_tflops and tflops) if one.matrix_dtype and tflops else (top_gb_per_s and gb_per_s)
    )
    return replace(
        summary,
        tflops_per_s=tflops,
        gb_per_s=gb_per_s,
        peak_tflops=top_tflops if tflops else None,
        peak_gb_per_s=top_gb_per_s if gb_per_s else None,
        roofline_share=max(shares) if bounded else None,
    )


def _doubts(case: Case, one: Measured, summary: Summary) -> Iterator[str]:
    rank, timer, median_ms = one.rank, case.timer or {}, summary.step_ms_median
    if not median_ms:
        if timer.get("kernels"):
            yield f"No kernel's name contains '{timer['kernels']}'."
        else:
            yield "It runs nothing on the GPU. Its cost is its host time."
        return
    if summary.tflops_per_s and summary.peak_tflops and summary.tflops_per_s > summary.peak_tflops:
        yield "Its TFLOP/s is above the device's peak: it does less work than was counted."
    # What it writes may still be in the cache when it ends.
    through_memory = ((rank.bytes_per_step or 0) - one.cache_bytes) / median_ms / 1e6
    if summary.peak_gb_per_s and through_memory > summary.peak_gb_per_s:
        yield "Its GB/s is above the device's peak: it moves fewer bytes than were counted."
    reasons = set(rank.throttle_reasons or ())
    slowed = (rank.sm_clock_mhz or 1) < SLOW_CLOCK * (rank.max_sm_clock_mhz or 1)
    if reasons - {"power cap"} or (reasons and slowed):
        causes = ", ".join(sorted(reasons))
        yield f"The GPU was throttled ({causes}). timer.pause_ms lets it recover."
    third = len(rank.step_ms) // 3
    if third >= 5 and case.device == "cuda" and timer["name"] not in ("host", "wall"):
        early, late = numpy.median(rank.step_ms[:third]), numpy.median(rank.step_ms[-third:])
        if abs(late - early) > DRIFT * median_ms:
            yield "Its time drifted by over 10% while it was sampled. Raise warmup."
