"""The figures of a job from the samples of its ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..plan.precisions import PRECISIONS
from ..records.case import Case
from ..records.layout import Layout
from ..records.result import RankResult, Summary
from .breakdown import with_breakdown, with_forecast
from .peaks import peak_tflops
from .spread import spread
from .straggler import Lag, bar_ms, find_lag

# The job needs the largest memory, and waits for the slowest set-up.
_WORST_OF_RANKS = (
    "peak_allocated_bytes", "peak_reserved_bytes", "peak_resident_bytes", "alloc_retries",
    "construct_s", "wrap_s", "first_step_s", "compile_s", "graphs", "graph_breaks", "recompiles",
    "launch_ms", "parameter_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes",
)  # fmt: skip


def shares_device(ranks: Sequence[RankResult]) -> bool:
    gpus = [rank.device_uuid for rank in ranks if rank.device_uuid]
    return len(set(gpus)) < len(gpus)


def summarise(
    case: Case, ranks: Sequence[RankResult], given_peak_tflops: float | None = None
) -> tuple[Summary, Lag | None]:
    """Ranks are never pooled: every time and rate is that of the rank with the longest window."""
    peak = given_peak_tflops or _data_sheet_peak(case, ranks)
    whole = Summary(
        parameters=ranks[0].parameters,
        compile_cache=max(ranks, key=lambda rank: rank.compile_s or 0.0).compile_cache,
        **{name: _worst(ranks, name) for name in _WORST_OF_RANKS},
    )
    if case.emulation:
        return with_forecast(with_breakdown(whole, case, ranks), case, ranks, peak), None
    step_ms = pd.DataFrame({rank.rank: rank.step_ms for rank in ranks})
    pace = int(step_ms.sum().argmax())
    mean_ms = float(step_ms[pace].mean())
    shared = shares_device(ranks)

    lag = None
    if all(rank.wait_ms is not None for rank in ranks):
        work_ms = step_ms - pd.DataFrame({rank.rank: rank.wait_ms for rank in ranks})
        own_devices = case.device == "cuda" and not shared
        lag = find_lag(work_ms, bar_ms(mean_ms, own_devices))
    straggler = lag if lag is not None and lag.recurring else None

    layout = Layout.of(case)
    summary = replace(
        whole,
        **spread(ranks[pace].step_ms),
        host_ms_median=float(pd.Series(ranks[pace].host_ms).median()),
        pace_rank=pace,
        final_loss=_final_loss(case, ranks),
        straggler_rank=straggler.rank if straggler else None,
        straggler_excess_ms=straggler.excess_ms if straggler else None,
    )
    if case.breakdown:
        summary = with_breakdown(summary, case, ranks)
    # Ranks that work on the same rows all report them.
    each = ranks[: len(ranks) // layout.pipeline : layout.context * layout.tensor]
    return _with_rates(summary, each, mean_ms / 1e3, None if shared else len(ranks), peak), lag


def untimed(case: Case, ranks: Sequence[RankResult]) -> Summary:
    counts = {name: _worst(ranks, name) for name in ("graphs", "graph_breaks", "recompiles")}
    return Summary(parameters=ranks[0].parameters, final_loss=_final_loss(case, ranks), **counts)


def _final_loss(case: Case, ranks: Sequence[RankResult]) -> float | None:
    last_stage = ranks[len(ranks) - len(ranks) // Layout.of(case).pipeline :]
    losses = _total(last_stage, "final_loss")
    return losses / len(last_stage) if losses is not None and math.isfinite(losses) else None


def _with_rates(
    summary: Summary,
    ranks: Sequence[RankResult],
    step_s: float,
    devices: int | None,
    peak: float | None,
) -> Summary:
    flops = _total(ranks, "flops_per_step")
    tokens_per_s = _ratio(_total(ranks, "tokens_per_step"), step_s)
    tflops_per_s = _ratio(flops, step_s * 1e12)
    mfu = _ratio(_ratio(tflops_per_s, devices), peak)
    return replace(
        summary,
        tokens_per_s=tokens_per_s,
        tokens_per_s_per_device=_ratio(tokens_per_s, devices),
        samples_per_s=_ratio(_total(ranks, "samples_per_step"), step_s),
        flops_per_step=flops,
        tflops_per_s=tflops_per_s,
        tflops_per_s_per_device=_ratio(tflops_per_s, devices),
        peak_tflops=None if mfu is None else peak,
        mfu=mfu,
    )


def _data_sheet_peak(case: Case, ranks: Sequence[RankResult]) -> float | None:
    names = {rank.device_name for rank in ranks}
    if case.device == "cpu" or len(names) > 1:
        return None
    dtype = "float8_e4m3fn" if case.precision == "fp8" else case.dtype
    return peak_tflops(names.pop(), dtype, PRECISIONS[case.precision].tf32)


def _total(ranks: Sequence[RankResult], name: str) -> Any:
    values = [getattr(rank, name) for rank in ranks]
    return None if None in values else sum(values)


def _worst(ranks: Sequence[RankResult], name: str) -> Any:
    values = (getattr(rank, name) for rank in ranks)
    return max((value for value in values if value is not None), default=None)


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None
