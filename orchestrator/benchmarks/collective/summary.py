"""The metrics and warnings of a collective, or of a test of each device."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator

from ...display.text import abridged, named_ranks
from ...results.case import Case
from ...results.machine import peak_gb_per_s, peak_tflops
from ...results.metrics import Summary, combine_ranks
from ...results.records import RankResult, Ranks, shares_device
from ...results.stats import grouped, spread
from ...results.warnings import Notice, warning
from ...workloads.collectives.specs import DEVICE_TESTS
from ...workloads.formulas import bus_factor
from ..warnings import hardware_warnings, rank_warnings
from .plan import LATENCY_BYTES, size_bytes

# How much longer than the others a group or a device may take. Ranks that share differ more.
SLOW, SLOW_IF_SHARED = 0.10, 0.50
# Healthy GPUs reach 65% of their peak FLOP/s and 85% of their bandwidth, from these sizes on.
LOW_SHARE = {"matmul": 0.5, "copy": 0.7}
FULL_SPEED_BYTES = {"matmul": 2**27, "copy": 2**29}


def summarise_collective(case: Case, ranks: Ranks, given_peak_tflops: float | None) -> Summary:
    """As for a model, the times are those of the rank with the longest window."""
    assert case.shape is not None
    kind, pace = case.workload_args["kind"], max(ranks, key=lambda rank: sum(rank.step_ms))
    step_s, name = statistics.fmean(pace.step_ms) / 1e3, pace.device_name
    summary = combine_ranks(ranks).replace(
        **spread(pace.step_ms),
        host_ms_median=statistics.median(pace.host_ms),
        pace_rank=pace.rank,
        slow_ranks=_slow(case, ranks),
    )
    if kind == "matmul":
        flops = 2 * math.isqrt(case.shape[0]) ** 3
        peak = given_peak_tflops or peak_tflops(name, case.dtype, tf32=False)
        rate = flops / step_s / 1e12
        return summary.replace(
            flops_per_step=flops,
            tflops_per_s_per_device=rate,
            peak_tflops=peak,
            roofline_share=peak and rate / peak,
        )
    moved = size_bytes(case) * (2 if kind == "copy" else 1)
    rate = moved / step_s / 1e9
    summary = summary.replace(bytes_per_step=moved, gb_per_s=rate)
    if kind == "copy":
        peak = peak_gb_per_s(name)
        return summary.replace(peak_gb_per_s=peak, roofline_share=peak and rate / peak)
    return summary.replace(bus_gb_per_s=rate * bus_factor(kind, case.workload_args["ranks"]))


def group_ms(ranks: Ranks) -> dict[int | None, float]:
    """For each group, the median time of its slowest rank."""
    times: dict[int | None, float] = {}
    for rank in ranks:
        times[rank.group] = max(times.get(rank.group, 0.0), statistics.median(rank.step_ms))
    return times


def _slow(case: Case, ranks: Ranks) -> list[int] | None:
    """None where there is nothing to compare with, or where latency is all that was measured."""
    times = group_ms(ranks)
    small = case.workload_args["kind"] not in DEVICE_TESTS and size_bytes(case) < LATENCY_BYTES
    if len(times) < 2 or small:
        return None
    limit = (1 + slow_bar(case, ranks)) * statistics.median_low(times.values())
    return [rank.rank for rank in ranks if times[rank.group] > limit]


def slow_bar(case: Case, ranks: Ranks) -> float:
    return SLOW if case.device == "cuda" and not shares_device(ranks) else SLOW_IF_SHARED


def is_weak(case: Case, ranks: Ranks, summary: Summary, rank: RankResult) -> bool:
    """Whether its device is far below the data sheet, in a test that should come near that."""
    kind, share = case.workload_args["kind"], summary.roofline_share
    if not share or shares_device(ranks) or size_bytes(case) < FULL_SPEED_BYTES[kind]:
        return False
    own = share * (summary.step_ms_mean or 0) / statistics.fmean(rank.step_ms)
    return own < LOW_SHARE[kind] and case.dtype != "float32"


def collective_warnings(case: Case, ranks: Ranks, summary: Summary, cores: int) -> Iterator[Notice]:
    own, shared = case.workload_args, shares_device(ranks)
    yield from hardware_warnings(case, ranks, cores)
    yield from rank_warnings(ranks)
    ours = Counter(rank.device_uuid for rank in ranks)
    if crowded := [r for r in ranks if (r.gpu_processes or 0) > ours[r.device_uuid]]:
        yield _about("gpu_in_use", "Another process is using the GPU of {}.", crowded)
    if sockets := [rank for rank in ranks if "NET/Socket" in (rank.transports or ())]:
        advice = "Check NCCL_IB_DISABLE, NCCL_IB_HCA, the network plugin and NCCL's log."
        cause = "as ranks on one GPU must." if shared else f"not RDMA or NVLink. {advice}"
        yield _about("nccl_sockets", "NCCL fell back to TCP sockets for {}, " + cause, sockets)
    if slow := [] if shared else [rank for rank in ranks if "SHM" in (rank.transports or ())]:
        yield _about(
            "no_nvlink", "NCCL goes through host memory, not NVLink or PCIe, for {}.", slow
        )
    if slow := [rank for rank in ranks if _without_gpudirect(rank.transports or ())]:
        advice = "Check nvidia-peermem or DMA-BUF, and NCCL_NET_GDR_LEVEL."
        yield _about("no_gpudirect", "GPUDirect RDMA is not in use for {}. " + advice, slow)
    # An all-to-all sends an equal part to every rank, so most of it leaves the node.
    if own["ranks"] > own["nodes"] > 1 and own["kind"] != "all_to_all":
        yield warning(
            "mostly_within_nodes",
            "Most of these ranks' traffic stays within nodes, so the bus bandwidth is not the "
            "speed of a link between them. collective.span=across measures that.",
        )
    if slow := [rank for rank in ranks if rank.rank in (summary.slow_ranks or ())]:
        yield _about("slow_ranks", "Slower than the rest: {}.", slow)
    kind, share = own["kind"], summary.roofline_share
    if share and not shared and size_bytes(case) >= FULL_SPEED_BYTES[kind]:
        if any(is_weak(case, ranks, summary, rank) for rank in ranks):
            text = f"The slowest device reaches only {share:.0%} of its data sheet's peak."
            yield warning("slow_device", text, share=share)
        elif share > 1:
            text = f"That is {share:.0%} of the device's peak, which is impossible."
            yield warning("above_peak", text, share=share)


def _without_gpudirect(transports: Collection[str]) -> bool:
    rdma = any(own.startswith("NET/") and own != "NET/Socket" for own in transports)
    return rdma and "GDRDMA" not in transports


def _about(code: str, text: str, ranks: Ranks) -> Notice:
    names = [
        f"{named_ranks([rank.rank for rank in own])} on {host}"
        for host, own in grouped(ranks, lambda rank: rank.host).items()
    ]
    return warning(code, text.format(abridged(names, 8, "; ")), ranks=[r.rank for r in ranks])
