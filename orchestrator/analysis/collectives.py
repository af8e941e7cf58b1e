"""The figures and warnings of a collective, or of a test of each device."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..records.case import Case
from ..records.result import RankResult, Summary
from ..workloads.collectives.specs import DEVICE_TESTS
from ..workloads.formulas import bus_factor
from . import peaks
from .doubts import about_hardware
from .spread import spread
from .summary import shares_device
from .units import ranges

# How much longer than the others a group or a device may take. Ranks that share differ more.
SLOW, SLOW_IF_SHARED = 0.10, 0.50
# Healthy GPUs reach 65% of their peak FLOP/s and 85% of their bandwidth, from these sizes on.
LOW_SHARE = {"matmul": 0.5, "copy": 0.7}
FULL_SPEED_BYTES = {"matmul": 2**27, "copy": 2**29}


def summarise_collective(
    case: Case, ranks: Sequence[RankResult], given_peak_tflops: float | None
) -> Summary:
    """As for a model, the times are those of the rank with the longest window."""
    assert case.shape is not None
    kind, pace = case.workload_args["kind"], max(ranks, key=lambda rank: sum(rank.step_ms))
    step_s, name = statistics.fmean(pace.step_ms) / 1e3, pace.device_name
    summary = Summary(
        **spread(pace.step_ms),
        host_ms_median=statistics.median(pace.host_ms),
        pace_rank=pace.rank,
        slow_ranks=_slow(case, ranks),
    )
    if kind == "matmul":
        flops = 2 * math.isqrt(case.shape[0]) ** 3
        peak = given_peak_tflops or peaks.peak_tflops(name, case.dtype, tf32=False)
        rate = flops / step_s / 1e12
        return replace(
            summary,
            flops_per_step=flops,
            tflops_per_s_per_device=rate,
            peak_tflops=peak,
            roofline_share=peak and rate / peak,
        )
    moved = case.size_bytes * (2 if kind == "copy" else 1)
    rate = moved / step_s / 1e9
    summary = replace(summary, bytes_per_step=moved, gb_per_s=rate)
    if kind == "copy":
        peak = peaks.peak_gb_per_s(name)
        return replace(summary, peak_gb_per_s=peak, roofline_share=peak and rate / peak)
    return replace(summary, bus_gb_per_s=rate * bus_factor(kind, case.workload_args["ranks"]))


def collective_doubts(
    case: Case, ranks: Sequence[RankResult], summary: Summary, cores: int
) -> Iterator[str]:
    own, shared = case.workload_args, shares_device(ranks)
    yield from about_hardware(case, ranks, summary, cores)
    ours = Counter(rank.device_uuid for rank in ranks)
    if crowded := [r for r in ranks if (r.gpu_processes or 0) > ours[r.device_uuid]]:
        yield f"Another process is using the GPU of {_named(crowded)}."
    if sockets := [rank for rank in ranks if "NET/Socket" in (rank.transports or ())]:
        cause = (
            "as it must for ranks that share a GPU"
            if shared
            else "and not over NVLink or RDMA. Check NCCL_IB_DISABLE, NCCL_IB_HCA and the network "
            "plugin; the logs have NCCL's account"
        )
        yield f"NCCL fell back to TCP sockets for {_named(sockets)}, {cause}."
    if own["ranks"] > own["nodes"] > 1:
        yield (
            "Most of these ranks' traffic stays within nodes, so the bus bandwidth is not the "
            "speed of a link between them. collective.span=across measures that."
        )
    if slow := [rank for rank in ranks if rank.rank in (summary.slow_ranks or ())]:
        yield f"Slower than the rest: {_named(slow)}."
    kind, share = own["kind"], summary.roofline_share
    if share and not shared and case.size_bytes >= FULL_SPEED_BYTES[kind]:
        if share < LOW_SHARE[kind] and case.dtype != "float32":
            yield f"The slowest device reaches only {share:.0%} of its data sheet's peak."
        elif share > 1:
            yield f"That is {share:.0%} of the device's peak, which is impossible."


def group_ms(ranks: Sequence[RankResult]) -> dict[int | None, float]:
    """For each group, the median time of its slowest rank."""
    times: dict[int | None, float] = {}
    for rank in ranks:
        times[rank.group] = max(times.get(rank.group, 0.0), statistics.median(rank.step_ms))
    return times


def _slow(case: Case, ranks: Sequence[RankResult]) -> list[int] | None:
    """None where there is nothing to compare with, or where latency is all that was measured."""
    times = group_ms(ranks)
    if len(times) < 2 or (
        case.workload_args["kind"] not in DEVICE_TESTS and case.size_bytes < 2**24
    ):
        return None
    bar = SLOW if case.device == "cuda" and not shares_device(ranks) else SLOW_IF_SHARED
    usual = statistics.median_low(times.values())
    return [rank.rank for rank in ranks if times[rank.group] > (1 + bar) * usual]


def _named(ranks: Sequence[RankResult]) -> str:
    hosts: dict[str | None, list[int]] = {}
    for rank in ranks:
        hosts.setdefault(rank.host, []).append(rank.rank)
    names = [f"rank{'s' * (len(own) > 1)} {ranges(own)} on {host}" for host, own in hosts.items()]
    return "; ".join(names[:8]) + (f"; and {len(names) - 8} more hosts" if len(names) > 8 else "")
