"""A script's metrics, warnings and bottleneck, from the samples of its ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median, median_low

import pandas as pd

from ...display.text import amount
from ...launch.supervisor import CaseReport
from ...results.machine import peak_tflops
from ...results.metrics import Summary
from ...results.records import RankResult, Ranks, Result, rank_name, shares_device
from ...results.stats import spread
from ...results.warnings import Notice, warning
from ..model.straggler import Lag, bar_ms, find_lag
from ..model.summary import over_ranks, step_warnings, with_rates, without_energy
from ..warnings import hardware_warnings

# Input, the host or communication is the bottleneck if it takes this share of a step.
BOTTLENECK_SHARE = 0.2
# Memory counts as growing if the timed steps added this share of its peak.
GROWTH_SHARE = 0.02


def script_result(report: CaseReport) -> Result:
    case, ranks = report.task.case, report.ranks
    if stated := case.workload_args.get("tokens_per_step"):
        each = stated / len(ranks)
        ranks = [rank.replace(tokens_per_step=each, positions_per_step=None) for rank in ranks]
    if len(ranks) == 1:
        ranks = [ranks[0].replace(wait_ms=None)]
    summary, lag = summarise_script(ranks, report.task.point.peak_tflops)
    warnings = list(hardware_warnings(case, ranks, report.environment["cores"]))
    warnings += [*step_warnings(case, ranks, summary, lag), *_warnings(report, summary)]
    warnings = [own for own in warnings if not (stated and own.code == "batches_unknown")]
    return replace(report, ranks=ranks).result(summary, warnings)


def summarise_script(ranks: Ranks, given_peak_tflops: float | None) -> tuple[Summary, Lag | None]:
    """Rates are those of the rank with the longest window, and parts of the one that works most."""
    pace = max(ranks, key=lambda rank: sum(rank.step_ms))
    busiest = max(ranks, key=lambda rank: _mean(rank.step_ms) - _mean(rank.wait_ms))
    step_ms, shared, on_gpu = fmean(pace.step_ms), shares_device(ranks), pace.device != "cpu"
    lag = _lag(ranks, bar_ms(step_ms, own_devices=on_gpu and not shared))
    straggler = lag if lag is not None and lag.recurring else None
    summary = over_ranks(ranks).replace(
        **spread(pace.step_ms),
        host_ms_median=median(pace.host_ms),
        pace_rank=pace.rank,
        data_wait_ms=pace.data_wait_ms and max(_mean(rank.data_wait_ms) for rank in ranks),
        forward_ms=busiest.step_forward_ms and fmean(busiest.step_forward_ms),
        backward_ms=busiest.step_backward_ms and fmean(busiest.step_backward_ms),
        optimizer_ms=busiest.step_optimizer_ms and fmean(busiest.step_optimizer_ms),
        communication_ms=busiest.wait_ms and fmean(busiest.wait_ms),
        other_ms=_mean(busiest.step_other_ms),
        pauses=pace.pauses,
        straggler_rank=straggler and straggler.rank,
        straggler_excess_ms=straggler and straggler.excess_ms,
        straggler_cause=straggler and _cause(ranks, straggler.rank),
    )
    shares = {
        "input": summary.data_wait_ms or 0.0,
        "host": _host_ms(busiest),
        "communication": summary.communication_ms or 0.0,
    }
    largest = max(shares, key=shares.__getitem__)
    bound = largest if shares[largest] >= BOTTLENECK_SHARE * step_ms else "compute"
    dtype = pace.matmul_dtype or ""
    peak = given_peak_tflops or peak_tflops(
        pace.device_name, dtype.replace("tf32", "float32"), dtype == "tf32"
    )
    if pace.pauses:
        summary = without_energy(summary, "the pauses between the timed steps use some too")
    summary = with_rates(summary, ranks, step_ms / 1e3, None if shared else len(ranks), peak)
    return summary.replace(bound_by="straggler" if straggler else bound), lag


def _mean(values: Sequence[float] | None) -> float:
    return fmean(values) if values else 0.0


def _host_ms(rank: RankResult) -> float:
    """On the CPU, it cannot be told from a forward that is not seen."""
    if rank.starved_ms is None:
        return _mean(rank.step_other_ms) if rank.step_forward_ms else 0.0
    return rank.starved_ms


def _lag(ranks: Ranks, bar: float) -> Lag | None:
    """Where a strategy's waits are not seen, a rank that waits for input still shows."""
    if len(ranks) == 1:
        return None
    steps, waits, inputs = (
        pd.DataFrame(
            {rank.rank: getattr(rank, name) or [0.0] * len(rank.step_ms) for rank in ranks}
        )
        for name in ("step_ms", "wait_ms", "data_wait_ms")
    )
    return find_lag(steps - waits, bar) or find_lag(inputs, bar)


def _cause(ranks: Ranks, slow: int) -> str:
    def parts(rank: RankResult) -> dict[str, float]:
        loading, host = _mean(rank.data_wait_ms), _host_ms(rank)
        compute = _mean(rank.step_ms) - _mean(rank.wait_ms) - loading - host
        return {"input": loading, "host": host, "compute": compute}

    own, others = parts(ranks[slow]), [parts(rank) for rank in ranks if rank.rank != slow]
    return max(own, key=lambda name: own[name] - median_low(other[name] for other in others))


def _warnings(report: CaseReport, summary: Summary) -> Iterator[Notice]:
    ranks = report.ranks
    if report.task.case.device == "cuda" and ranks[0].device == "cpu":
        yield warning("script_on_cpu", "The script trains on the CPU, although there is a GPU.")
    worst = max(ranks, key=lambda rank: rank.memory_growth_bytes or 0)
    growth, peak = (
        worst.memory_growth_bytes,
        worst.peak_allocated_bytes or worst.peak_resident_bytes,
    )
    if growth and peak and growth * len(worst.step_ms) > GROWTH_SHARE * peak:
        text = (
            f"The memory of rank {rank_name(ranks, worst.rank)} grows by "
            f"{amount(round(growth))} per step. Look for tensors that are kept, such as a loss "
            "that is stored without .item()."
        )
        yield warning("memory_grows", text, rank=worst.rank, bytes_per_step=growth)
    if report.task.case.profiled and report.task.replicate == 0 and ranks[0].profile is None:
        yield warning(
            "profile_unwritten", "There is no profile. It needs 5 steps after the timed ones."
        )
    if report.failure is not None:
        text = f"The script failed after the timed steps. {report.failure.reason}"
        yield warning("failed_after_timing", text)
