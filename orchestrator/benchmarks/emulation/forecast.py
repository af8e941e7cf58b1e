"""The arithmetic of a forecast. docs/emulation.md gives the model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...launch.supervisor import CaseReport
from ...parallel.strategies import layout_of
from ...results.case import Case
from ...results.metrics import Summary
from ...results.records import CollectiveCount, Ranks, Result
from ...results.warnings import warning
from ...workloads.formulas import bus_factor
from ..model.summary import (
    compute_ms_of,
    data_sheet_peak,
    over_ranks,
    pipeline_step_ms,
    step_warnings,
    untimed_result,
    with_breakdown,
)
from ..warnings import hardware_warnings
from .network import Links, links_of

_PAIRWISE = ("send", "recv")
MEAN_LOAD = warning(
    "mean_expert_load",
    "The emulated rank's experts get the mean number of tokens, and a real job's busiest rank gets "
    "more. model.routing=balanced makes the two the same.",
)


def message_ms(message: CollectiveCount, links: Links) -> float:
    """One collective: as it was measured in a group of that shape, or else as a ring."""
    kind, ranks, size = message["kind"], message["ranks"], message["bytes"]
    nodes = message["nodes"] or 1
    for curve in links.curves:
        if (curve.kind, curve.ranks, curve.nodes) == (kind, ranks, nodes):
            return curve.at(size)
    # For each link: the hops over it, and the bytes that one rank's port has to carry.
    local = ranks / nodes
    loads: list[tuple[int, float]]
    if kind in _PAIRWISE:
        loads = [(nodes == 1, size), (nodes > 1, size)]
    elif kind in ("all_to_all", "gather", "scatter"):
        loads = [(local > 1, size * (local - 1) / ranks), (nodes > 1, size * (1 - local / ranks))]
    else:
        rounds, carried = 1 + (kind == "all_reduce"), size * bus_factor(kind, ranks)
        # The group's ranks on a node each lead a ring of their own out of it.
        loads = [(rounds * (ranks - nodes), carried), (rounds * (nodes - 1), carried / local)]
    latency_us = transfer_ms = 0.0
    for link, (hops, load) in zip((links.intra, links.inter), loads, strict=True):
        if hops:
            assert link is not None
            latency_us += hops * link.latency_us
            transfer_ms = max(transfer_ms, load / link.gb_per_s / 1e6)
    return latency_us / 1e3 + transfer_ms


def lanes_ms(messages: Sequence[CollectiveCount], links: Links) -> list[float]:
    """How long each group is busy in a step. Groups work side by side, as do directions."""
    lanes: dict[tuple[Any, ...], float] = defaultdict(float)
    for message in messages:
        lane = message["ranks"], message["stride"], message["kind"] in _PAIRWISE and message["kind"]
        lanes[lane] += message["count"] * message_ms(message, links)
    return list(lanes.values())


def with_forecast(
    summary: Summary, case: Case, stages: Ranks, peak_tflops: float | None
) -> Summary:
    """From full overlap to none. `stages` are the ranks that were emulated."""
    assert case.emulation is not None
    data, first = layout_of(case).data, stages[0]
    flops = first.flops_per_step and first.flops_per_step * data
    summary = summary.replace(flops_per_step=flops)
    if case.emulation["network"] is None:
        return summary
    links = links_of(case.emulation)
    sent = [stage.collectives or [] for stage in stages]
    lanes = [lanes_ms(messages, links) for messages in sent]
    repeated = [lanes_ms([m for m in messages if not m["once"]], links) for messages in sent]
    both = list(zip(map(compute_ms_of, stages), repeated, strict=True))
    # What is sent once a step, as gradients are, does not pass from stage to stage.
    low = pipeline_step_ms(case, stages, [max([own, *rest]) for own, rest in both])
    low = max([low, *(ms for each in lanes for ms in each)])
    high = pipeline_step_ms(case, stages, [own + sum(rest) for own, rest in both])
    high += max(sum(each) - sum(rest) for each, rest in zip(lanes, repeated, strict=True))
    amounts = {
        "tokens_per_s": first.tokens_per_step and first.tokens_per_step * data,
        "samples_per_s": first.samples_per_step and first.samples_per_step * data,
        "mfu": flops and peak_tflops and flops / 1e12 / peak_tflops / case.world_size,
    }
    rates: dict[str, Any] = {
        f"forecast_{name}_{end}": amount / step_ms * 1e3 if amount else None
        for name, amount in amounts.items()
        for end, step_ms in (("low", high), ("high", low))
    }
    return summary.replace(
        forecast_communication_ms=max(sum(each, 0.0) for each in lanes),
        forecast_step_ms_low=low,
        forecast_step_ms_high=high,
        peak_tflops=peak_tflops if amounts["mfu"] else None,
        **rates,
    )


def emulated_result(report: CaseReport) -> Result:
    case, stages = report.task.case, report.ranks
    if any(stage.interpreted for stage in stages):
        return untimed_result(report)
    summary = with_breakdown(over_ranks(stages, all_ranks=False), case, stages)
    peak = report.task.point.peak_tflops or data_sheet_peak(case, stages)
    summary, cores = with_forecast(summary, case, stages, peak), report.environment["cores"]
    # The stages ran one after the other, so they never shared the device.
    hardware = (notice for stage in stages for notice in hardware_warnings(case, [stage], cores))
    warnings = [*hardware, *step_warnings(case, stages, summary, None)]
    if layout_of(case).expert > 1 and case.workload_args.get("routing") != "balanced":
        warnings.append(MEAN_LOAD)
    return report.result(summary, warnings)
