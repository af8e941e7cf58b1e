"""The records of a group of operator cases."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...launch.protocol import MeasuredVariant
from ...results.case import Case
from ...results.machine import peak_gb_per_s, peak_tflops
from ...results.metrics import Summary, combine_ranks
from ...results.plan import CaseGroup
from ...results.records import Environment, Result
from ...results.stats import median_interval, spread
from ...results.warnings import Notice, warning
from ..warnings import drift, ecc_errors, throttling
from .plan import timer_of

DRIFT, SLOW_CLOCK = 0.10, 0.9


@dataclass(frozen=True)
class RunContext:
    """What all records of a run share. The peaks are the user's own, if given."""

    started_at: str
    environment: Environment
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None


def results_of(
    group: CaseGroup, measured: Sequence[MeasuredVariant], context: RunContext
) -> Iterator[Result]:
    ranked = {m.variant: statistics.median(m.rank.step_ms) for m in measured if m.reference}
    dtype = next((m.dtype for m in measured if m.dtype), group.case.dtype)
    for one in measured:
        case, summary = group.case_of(one.variant).replace(dtype=dtype), Summary()
        warnings = one.rank.notices
        if one.status == "ok" and not one.rank.interpreted:
            summary = _summary(case, one, ranked, context)
            warnings += _warnings(case, one, summary)
        yield Result(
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
            environment=context.environment,
        ).warned(*warnings)


def _summary(
    case: Case, one: MeasuredVariant, ranked: Mapping[Any, float], context: RunContext
) -> Summary:
    rank, timer = one.rank, timer_of(case)
    low, high = median_interval(rank.step_ms) or (None, None)
    summary = combine_ranks([rank]).replace(
        **spread(rank.step_ms),
        step_ms_median_low=low,
        step_ms_median_high=high,
        host_ms_median=statistics.median(rank.host_ms),
        pace_rank=0,
        flops_per_step=rank.flops_per_step,
        bytes_per_step=rank.bytes_per_step,
        compile_cache=rank.compile_cache,
    )
    median_ms = summary.step_ms_median
    if not median_ms:
        return summary
    if reference_ms := ranked.get(one.reference):
        summary = summary.replace(reference=one.reference, speedup=reference_ms / median_ms)
    # A filter or the host timer leaves part of the work out of the time, so no rate follows.
    if timer.kernels or (timer.name == "host" and case.device != "cpu"):
        return summary
    tflops = rank.flops_per_step and rank.flops_per_step / median_ms / 1e9
    gb_per_s = rank.bytes_per_step and rank.bytes_per_step / median_ms / 1e6
    device = rank.device_name if case.device == "cuda" else None
    vector = "float64" if case.dtype in ("float64", "complex128") else "float32"
    tf32 = one.matrix_dtype is not None and case.precision == "tf32"
    top_tflops = context.peak_tflops or peak_tflops(device, one.matrix_dtype or vector, tf32)
    top_gb_per_s = context.peak_gb_per_s or peak_gb_per_s(device)
    rates = ((tflops, top_tflops), (gb_per_s, top_gb_per_s))
    shares = [rate / top for rate, top in rates if rate and top]
    # Without the peak that bounds a matmul, the share of the other one would mislead.
    bounded = top_tflops if one.matrix_dtype and tflops else top_gb_per_s and gb_per_s
    return summary.replace(
        tflops_per_s=tflops,
        gb_per_s=gb_per_s,
        peak_tflops=top_tflops if tflops else None,
        peak_gb_per_s=top_gb_per_s if gb_per_s else None,
        roofline_share=max(shares) if bounded else None,
    )


def _warnings(case: Case, one: MeasuredVariant, summary: Summary) -> Iterator[Notice]:
    rank, timer, median_ms = one.rank, timer_of(case), summary.step_ms_median
    if not median_ms:
        if timer.kernels:
            yield warning("no_kernel", f"No kernel's name contains '{timer.kernels}'.")
        else:
            yield warning("no_kernel", "The call launches no kernel. Its cost is its host time.")
        return
    if summary.tflops_per_s and summary.peak_tflops and summary.tflops_per_s > summary.peak_tflops:
        text = "TFLOP/s is above the device's peak: the call does less work than was counted."
        yield warning("above_peak", text, metric="tflops_per_s")
    # What it writes may still be in the cache when it ends.
    through_memory = ((rank.bytes_per_step or 0) - one.cache_bytes) / median_ms / 1e6
    if summary.peak_gb_per_s and through_memory > summary.peak_gb_per_s:
        text = "GB/s is above the device's peak: the call moves fewer bytes than were counted."
        yield warning("above_peak", text, metric="gb_per_s")
    slowed = (rank.sm_clock_mhz or 1) < SLOW_CLOCK * (rank.max_sm_clock_mhz or 1)
    yield from throttling([rank], cap_counts=slowed, advice="timer.pause_ms lets it recover.")
    yield from ecc_errors([rank])
    if case.device == "cuda" and timer.name not in ("host", "wall"):
        yield from drift(rank.step_ms, DRIFT, fewest=5)
