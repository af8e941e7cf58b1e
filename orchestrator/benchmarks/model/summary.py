"""A job's metrics and warnings, from the samples of its ranks."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from ...display.text import joined
from ...executors.registry import executor_of
from ...launch.supervisor import CaseReport
from ...parallel.stages import schedule_ms
from ...parallel.strategies import Mesh, layout_of, strategy_of
from ...results.case import Case
from ...results.machine import peak_gb_per_s, peak_tflops
from ...results.metrics import Summary, Traffic, combine_ranks, total
from ...results.records import RankResult, Ranks, Result, rank_name, shares_device
from ...results.stats import grouped, spread
from ...results.warnings import Notice, warning
from ...settings.training import PRECISIONS
from ..warnings import drift, hardware_warnings, rank_warnings
from .straggler import Lag, cause_of, imbalances, lag_of

DRIFT = {"cuda": 0.05, "accelerator": 0.05, "cpu": 0.25}
# Below this share of the step, the GPU's idle time is worth a warning.
HOST_BOUND = 0.8
UNEVEN = 0.15


def model_result(report: CaseReport) -> Result:
    case, ranks = report.task.case, report.ranks
    if any(rank.interpreted for rank in ranks):
        return untimed_result(report)
    summary, lag = summarise(case, ranks, report.task.point.peak_tflops)
    warnings = list(hardware_warnings(case, ranks, report.environment["cores"]))
    warnings += [*step_warnings(case, ranks, summary, lag), *_later_failure(report)]
    return report.result(summary, warnings)


def untimed_result(report: CaseReport) -> Result:
    """Under Triton's interpreter. A rank that ran no kernel has waited for one that did."""
    ranks = [rank.as_interpreted() for rank in report.ranks]
    loss = None if report.task.case.emulation else _final_loss(report.task.case, ranks)
    summary = combine_ranks(ranks).replace(parameters=ranks[0].parameters, final_loss=loss)
    warnings = [*rank_warnings(ranks), *_later_failure(report)]
    return replace(report, ranks=ranks).result(summary, warnings)


def summarise(
    case: Case, ranks: Ranks, given_peak_tflops: float | None = None
) -> tuple[Summary, Lag | None]:
    """Ranks are never pooled: every time and rate is that of the rank with the longest window."""
    step_ms = pd.DataFrame({rank.rank: rank.step_ms for rank in ranks})
    pace = int(step_ms.sum().argmax())
    mean_ms, shared = float(step_ms[pace].mean()), shares_device(ranks)
    lag = lag_of(case, ranks, mean_ms)
    straggler = lag if lag is not None and lag.recurring else None
    summary = over_ranks(ranks).replace(
        **spread(ranks[pace].step_ms),
        host_ms_median=statistics.median(ranks[pace].host_ms),
        pace_rank=pace,
        final_loss=_final_loss(case, ranks),
        straggler_rank=straggler and straggler.rank,
        straggler_excess_ms=straggler and straggler.excess_ms,
        straggler_cause=straggler and cause_of(straggler, ranks),
    )
    if ranks[pace].data_wait_ms:
        inputs = pd.DataFrame({rank.rank: rank.data_wait_ms for rank in ranks}).mean()
        summary = summary.replace(data_wait_ms=float(inputs.max()))
    if case.phase == "generate":
        summary = _with_latencies(summary, ranks[pace], shared)
    if case.breakdown:
        summary = with_breakdown(summary, case, ranks)
    if (layout := layout_of(case)).pipeline > 1:
        summary = summary.replace(bubble_share=_bubble_share(ranks, mean_ms))
    # Ranks that work on the same samples all report them.
    each = ranks[: len(ranks) // layout.pipeline : layout.context * layout.tensor]
    peak = given_peak_tflops or data_sheet_peak(case, ranks)
    if case.phase == "backward":
        summary = without_energy(summary, "the untimed forwards use some too")
    return with_rates(summary, each, mean_ms / 1e3, None if shared else len(ranks), peak), lag


def _bubble_share(ranks: Ranks, step_ms: float) -> float | None:
    """Of the job's step without the optimizer, for the rank that is idle least.

    A later stage's own steps are shorter, since its last one ends before that of the first stage.
    """
    idle = [
        1 - (own.forward_ms + own.backward_ms) / (step_ms - (own.optimizer_ms or 0))
        for own in ranks
        if own.forward_ms and own.backward_ms
    ]
    return min(idle, default=None)


def _with_latencies(summary: Summary, rank: RankResult, shared: bool) -> Summary:
    assert rank.first_token_ms and rank.token_ms
    tpot_ms, tails = statistics.fmean(rank.token_ms), spread(rank.token_ms)
    gb_per_s = _ratio(rank.bytes_per_token, tpot_ms * 1e6)
    peak = None if shared else peak_gb_per_s(rank.device_name)
    return summary.replace(
        ttft_ms=statistics.fmean(rank.first_token_ms),
        tpot_ms=tpot_ms,
        tpot_ms_p50=tails["step_ms_median"],
        tpot_ms_p90=tails["step_ms_p90"],
        tpot_ms_p99=tails["step_ms_p99"],
        decode_gb_per_s=gb_per_s,
        peak_gb_per_s=peak,
        bandwidth_share=_ratio(gb_per_s, peak),
    )


def over_ranks(ranks: Ranks, all_ranks: bool = True) -> Summary:
    slowest = max(ranks, key=lambda rank: rank.compile_s or 0.0)
    summary = combine_ranks(ranks, all_ranks)
    # In a container, a rank may not see that others use its GPU.
    if all_ranks and shares_device(ranks):
        summary = without_energy(summary, "ranks shared a GPU").replace(gpu_busy_share=None)
    if not all_ranks:
        summary = without_energy(summary, "an emulation has no other GPUs and no communication")
    return summary.replace(parameters=ranks[0].parameters, compile_cache=slowest.compile_cache)


def without_energy(summary: Summary, why: str) -> Summary:
    """For a job whose GPUs' power is not that of its steps."""
    sampled = summary.power_w is not None or summary.no_energy or summary.temperature_c
    return summary.replace(power_w=None, no_energy=why) if sampled else summary


def with_breakdown(summary: Summary, case: Case, ranks: Ranks) -> Summary:
    """The parts of a step are those of the rank that works longest."""
    layout = layout_of(case)
    by_stage = grouped(ranks, lambda rank: layout.stage(rank.rank))
    stages = [max(own, key=lambda rank: rank.compute_ms or 0) for own in by_stage.values()]
    stages = every_stage(stages) if case.emulation else stages
    busiest = max(stages, key=lambda rank: rank.compute_ms or 0)
    kinds: dict[str, Traffic] = {}
    for sent in busiest.collectives or ():
        traffic = kinds.setdefault(sent["kind"], {"count": 0, "bytes": 0})
        traffic["count"] += sent["count"]
        traffic["bytes"] += sent["count"] * sent["bytes"]
    summary = summary.replace(
        forward_ms=busiest.forward_ms,
        backward_ms=busiest.backward_ms,
        optimizer_ms=busiest.optimizer_ms,
        collectives=kinds,
    )
    if any(rank.compute_ms is None for rank in ranks):
        return summary
    compute_ms = pipeline_step_ms(case, stages, list(map(compute_ms_of, stages)))
    measured_ms = summary.step_ms_mean if case.processes > 1 else None
    return summary.replace(
        compute_ms=compute_ms,
        bubble_ms=compute_ms - compute_ms_of(busiest) if len(stages) > 1 else None,
        exposed_ms=None if measured_ms is None else measured_ms - compute_ms,
    )


def every_stage(emulated: Ranks) -> list[RankResult]:
    """Each as often as there are pipeline ranks that it stands for."""
    return [own for own in emulated for _ in (own.timeline.orders if own.timeline else [own])]


def compute_ms_of(rank: RankResult) -> float:
    assert rank.compute_ms is not None
    return rank.compute_ms


def pipeline_step_ms(case: Case, stages: Ranks, busy_ms: Sequence[float]) -> float:
    once_ms = [min(stage.optimizer_ms or 0.0, compute_ms_of(stage)) for stage in stages]
    filling = strategy.filling if isinstance(strategy := strategy_of(case), Mesh) else 1.0
    return schedule_ms(busy_ms, once_ms, case.grad_accum, filling)


def step_warnings(case: Case, ranks: Ranks, summary: Summary, lag: Lag | None) -> Iterator[Notice]:
    if summary.mfu is not None and summary.mfu > 1:
        text = (
            f"MFU is {summary.mfu:.0%}, which is impossible: the peak of {summary.peak_tflops:g} "
            "TFLOP/s or the FLOP count does not fit this run."
        )
        yield warning("above_peak", text, mfu=summary.mfu)
    if (summary.bandwidth_share or 0) > 1:
        text = "Decode is above the peak memory bandwidth: the weights fit in the GPU's L2 cache."
        yield warning("above_peak", text, share=summary.bandwidth_share)
    # A script's bottleneck is named in `bound_by`.
    if case.kind != "script":
        yield from _idle_gpu(case, summary)
        yield from imbalances(case, ranks, summary)
    if retries := summary.alloc_retries:
        text = f"The allocator retried {retries} times in the timed steps. Try a smaller batch."
        yield warning("alloc_retries", text, retries=retries)
    times = max((rank.step_ms for rank in ranks), key=sum)
    yield from drift(times, DRIFT[case.device], fewest=3)
    mean, median = statistics.fmean(times), statistics.median(times)
    if abs(mean - median) > UNEVEN * median:
        text = f"The steps are uneven: median {median:.4g} ms, mean {mean:.4g} ms, which rates use."
        yield warning("uneven_steps", text, mean_ms=mean, median_ms=median)
    if lag is not None and not lag.recurring:
        text = (
            f"Rank {rank_name(ranks, lag.rank)} delayed the other ranks by {lag.longest_ms:.4g} ms "
            "in one step. Raise steps to see whether that recurs."
        )
        yield warning("rank_paused", text, rank=lag.rank, pause_ms=lag.longest_ms)
    if case.warmup == 0:
        yield warning("no_warmup", "warmup=0: the timed steps may include one-off costs.")
    yield from rank_warnings(ranks)


def _idle_gpu(case: Case, summary: Summary) -> Iterator[Notice]:
    busy, executor, layout = summary.gpu_busy_share, executor_of(case), layout_of(case)
    waiting = (summary.data_wait_ms or 0) / (summary.step_ms_mean or math.inf)
    if busy is None or busy + waiting >= HOST_BOUND:
        return
    uncapturable = [*strategy_of(case).uncapturable()] or (case.breakdown and not case.emulation)
    graphable = not (executor.uses_cuda_graphs or layout.pipeline > 1 or uncapturable)
    compilable = executor.compiler is None and case.strategy_args.get("schedule") != "zero_bubble"
    cures = joined(
        case.batch_size and "a larger batch_size",
        compilable and "executor=compile executor.scope=block",
        graphable and f"executor{'.cudagraphs=true' if executor.compiler else '=cudagraphs'}",
        by=", or ",
    )
    text = (
        f"The GPU is busy in only {busy:.0%} of the step, so this measures the host more than the "
        f"GPU. Try {cures or 'profile=true'}."
    )
    yield warning("host_bound", text, gpu_busy_share=busy)


def data_sheet_peak(case: Case, ranks: Ranks) -> float | None:
    names = {rank.device_name for rank in ranks}
    if case.device == "cpu" or len(names) > 1:
        return None
    dtype = "float8_e4m3fn" if case.precision == "fp8" else case.dtype
    return peak_tflops(names.pop(), dtype, PRECISIONS[case.precision].tf32)


def _later_failure(report: CaseReport) -> Iterator[Notice]:
    case, failure = report.task.case, report.failure
    if failure and case.checked and report.verified is None:
        advice = " A smaller batch gets it checked." if failure.status == "oom" else ""
        text = f"The executor was not checked, since eager failed.{advice} {failure.reason}"
        yield warning("unchecked", text, cause="eager_failed")
    elif failure and case.graph_options and report.graphs is None:
        yield warning("graphs_not_captured", f"No graphs could be captured. {failure.reason}")


def _final_loss(case: Case, ranks: Ranks) -> float | None:
    last_stage = ranks[len(ranks) - len(ranks) // layout_of(case).pipeline :]
    losses = total([rank.final_loss for rank in last_stage])
    return losses / len(last_stage) if losses is not None and math.isfinite(losses) else None


def with_rates(
    summary: Summary, ranks: Ranks, step_s: float, devices: int | None, peak: float | None
) -> Summary:
    flops = total([rank.flops_per_step for rank in ranks])
    tokens = total([rank.tokens_per_step for rank in ranks])
    filled = _ratio(tokens, total([rank.positions_per_step for rank in ranks]))
    tokens_per_s = _ratio(tokens, step_s)
    tflops_per_s = _ratio(flops, step_s * 1e12)
    mfu = _ratio(_ratio(tflops_per_s, devices), peak)
    energy_j = summary.power_w and summary.power_w * step_s
    return summary.replace(
        energy_j=energy_j,
        tokens_per_j=_ratio(tokens, energy_j),
        tokens_per_s=tokens_per_s,
        padding_share=None if filled is None else 1 - filled,
        tokens_per_s_per_device=_ratio(tokens_per_s, devices),
        samples_per_s=_ratio(total([rank.samples_per_step for rank in ranks]), step_s),
        flops_per_step=flops,
        tflops_per_s=tflops_per_s,
        tflops_per_s_per_device=_ratio(tflops_per_s, devices),
        peak_tflops=None if mfu is None else peak,
        mfu=mfu,
    )


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None
