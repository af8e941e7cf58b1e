"""From emulated ranks to a forecast of the job. docs/forecasts.md gives the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import NormalDist
from typing import Any

from ...display.text import plural, size
from ...launch.supervisor import CaseReport
from ...parallel.strategies import layout_of
from ...results.case import Case
from ...results.metrics import Summary
from ...results.records import CollectiveCount, Ranks, Result
from ...results.timeline import Message
from ...results.warnings import Notice, warning
from ..model.summary import (
    compute_ms_of,
    data_sheet_peak,
    every_stage,
    over_ranks,
    pipeline_step_ms,
    step_warnings,
    untimed_result,
    with_breakdown,
)
from ..warnings import hardware_warnings
from .arithmetic import beside_the_allocator, weight_shards
from .collective_model import PAIRWISE, Shape, collective_ms, groups_side_by_side
from .links import Links, links_of
from .replay import BUBBLE, WAITING, Conditions, Replayed, replay

# NCCL's kernels take about 20 of a GPU's 132 SMs. The jitter is an assumption.
CONTENTION, JITTER = 0.15, 0.01
TIMELINE_WIDTH = 60
SYMBOLS = {
    "forward": "F", "input_backward": "B", "backward": "B", "optimizer": "O", "other": "o",
    WAITING: "-", BUBBLE: ".",
}  # fmt: skip
MEAN_LOAD = warning(
    "mean_expert_load",
    "The emulated rank's experts get the mean number of tokens, and a real job's busiest rank gets "
    "more. model.routing=balanced makes the two the same.",
)
REPEATED_ROUTER = warning(
    "repeated_router",
    "An emulated all-gather repeats this rank's shard of the router, so the tokens may go to fewer "
    "experts than in a real job, and expert_load is not given. Set model.routing=balanced.",
)
NO_TIMELINE = warning(
    "no_timeline",
    "This emulation was stored without a timeline, so it has only a range. Run it again.",
)
# The codes of the warnings that depend on the network.
OF_THE_NETWORK = (
    "no_timeline", "network_of_other_devices", "does_not_fit", "training_time_unknown",
)  # fmt: skip


def emulated_result(report: CaseReport) -> Result:
    if repeats := _repeats_router(report):
        report = replace(report, ranks=[own.replace(expert_load=None) for own in report.ranks])
    case, stages = report.task.case, report.ranks
    if any(stage.interpreted for stage in stages):
        return untimed_result(report)
    summary = with_breakdown(over_ranks(stages, all_ranks=False), case, stages)
    flops, cores = stages[0].flops_per_step, report.environment["cores"]
    summary = summary.replace(flops_per_step=flops and flops * layout_of(case).data)
    # The stages ran one after the other, so they never shared the device.
    hardware = (notice for stage in stages for notice in hardware_warnings(case, [stage], cores))
    warnings = [*hardware, *step_warnings(case, stages, summary, None)]
    if layout_of(case).expert > 1 and case.workload_args.get("routing") != "balanced":
        warnings.append(MEAN_LOAD)
    if repeats:
        warnings.append(REPEATED_ROUTER)
    return with_forecast(report.result(summary, warnings), report.task.point.peak_tflops)


def _repeats_router(report: CaseReport) -> bool:
    case, routed = report.task.case, any(own.expert_load for own in report.ranks)
    return routed and weight_shards(case) > 1 and case.workload_args.get("routing") != "balanced"


def with_forecast(result: Result, given_peak_tflops: float | None) -> Result:
    case, summary, first = result.case, result.summary, result.ranks[0]
    assert case.emulation is not None
    if case.emulation["network"] is None:
        return result
    links, data = links_of(case.emulation), layout_of(case).data
    low, high, communication_ms = _bounds(case, every_stage(result.ranks), links)
    steps_ms, fields = {"_low": high, "_high": low}, dict[str, Any]()
    if timelines := [own.timeline for own in result.ranks if own.timeline]:
        ranks = replay(timelines, _conditions(case, links))
        step_ms, busiest = ranks[0].now, max(ranks, key=lambda rank: rank.compute_ms)
        low, high = min(low, step_ms), max(high, step_ms)
        steps_ms = {"": step_ms, "_low": high, "_high": low}
        lost = sorted(busiest.lost.items(), key=lambda item: -item[1])
        fields |= {
            "forecast_step_ms": step_ms,
            "forecast_lost_ms": {cause: ms for cause, ms in lost if ms > 1e-6 * step_ms},
            "forecast_timeline": {str(at): _strip(rank) for at, rank in enumerate(ranks)},
        }
    peak, flops = given_peak_tflops or data_sheet_peak(case, result.ranks), summary.flops_per_step
    amounts = {
        "tokens_per_s": first.tokens_per_step and first.tokens_per_step * data,
        "samples_per_s": first.samples_per_step and first.samples_per_step * data,
        "mfu": flops and peak and flops / 1e12 / peak / case.world_size,
    }
    fields |= {
        f"forecast_{name}{end}": amount / ms * 1e3 if amount else None
        for name, amount in amounts.items()
        for end, ms in steps_ms.items()
    }
    summary = summary.replace(
        forecast_communication_ms=communication_ms,
        forecast_step_ms_low=low,
        forecast_step_ms_high=high,
        peak_tflops=peak if amounts["mfu"] else None,
        **fields | _memory(case, summary, links),
    )
    result = result.replace(summary=summary)
    return result.warned(*_warnings(result, links), *([] if timelines else [NO_TIMELINE]))


def _uses_nccl(case: Case, links: Links) -> bool:
    return case.device != "cpu" or links.gpu is not None


def _message_ms(case: Case, links: Links, shape: Shape, size_bytes: int, stride: int) -> float:
    assert case.emulation is not None
    groups = groups_side_by_side(stride, case.emulation["ranks_per_node"])
    return collective_ms(shape, size_bytes, links, _uses_nccl(case, links), groups)


def _conditions(case: Case, links: Links) -> Conditions:
    assert case.emulation is not None
    per_node, nccl = case.emulation["ranks_per_node"], _uses_nccl(case, links)
    apart = case.world_size // layout_of(case).pipeline

    @cache
    def message_ms(own: Message) -> float:
        shape = Shape(own.kind, own.ranks, own.nodes(per_node))
        return _message_ms(case, links, shape, own.bytes, own.stride)

    @cache
    def label(own: Message) -> str:
        return f"{own.kind} of {own.ranks} ranks on {plural(own.nodes(per_node), 'node')}"

    def hand_over_ms(source: int, target: int, size_bytes: int) -> float:
        return message_ms(Message("send", 2, (target - source) * apart, source * apart, size_bytes))

    # Blom's estimate of the largest of so many normal values.
    worst = NormalDist().inv_cdf((case.world_size - 0.375) / (case.world_size + 0.25))
    contention = CONTENTION * nccl if links.contention is None else links.contention
    jitter = JITTER * nccl if links.jitter is None else links.jitter
    return Conditions(message_ms, label, hand_over_ms, contention, 1 + jitter * worst)


def _strip(rank: Replayed) -> str:
    """A symbol for what takes most of each equal slice of the step."""
    width, slices = rank.now / TIMELINE_WIDTH, defaultdict[int, dict[str, float]](dict)
    for start, end, what in rank.spans:
        for at in range(int(start / width), min(TIMELINE_WIDTH - 1, int(end / width)) + 1):
            inside = min(end, (at + 1) * width) - max(start, at * width)
            slices[at][SYMBOLS[what]] = slices[at].get(SYMBOLS[what], 0.0) + inside
    return "".join(max(own, key=own.__getitem__) for _, own in sorted(slices.items()))


def _bounds(case: Case, stages: Ranks, links: Links) -> tuple[float, float, float]:
    """The step under full overlap and under none, and the longest that a stage communicates."""
    sent = [stage.collectives or [] for stage in stages]
    lanes = [_lanes_ms(messages, case, links) for messages in sent]
    repeated = [_lanes_ms([m for m in messages if not m["once"]], case, links) for messages in sent]
    both = list(zip(map(compute_ms_of, stages), repeated, strict=True))
    # What is sent once a step, as gradients are, does not pass from stage to stage.
    low = pipeline_step_ms(case, stages, [max([own, *rest]) for own, rest in both])
    low = max([low, *(ms for each in lanes for ms in each)])
    high = pipeline_step_ms(case, stages, [own + sum(rest) for own, rest in both])
    high += max(sum(each) - sum(rest) for each, rest in zip(lanes, repeated, strict=True))
    return low, high, max(sum(each, 0.0) for each in lanes)


def _lanes_ms(messages: Sequence[CollectiveCount], case: Case, links: Links) -> list[float]:
    """How long each group is busy in a step. Groups work side by side, as do directions."""
    lanes: dict[tuple[Any, ...], float] = defaultdict(float)
    for own in messages:
        lane = own["ranks"], own["stride"], own["kind"] in PAIRWISE and own["kind"]
        shape = Shape(own["kind"], own["ranks"], own["nodes"] or 1)
        lanes[lane] += own["count"] * _message_ms(case, links, shape, own["bytes"], own["stride"])
    return list(lanes.values())


def _memory(case: Case, summary: Summary, links: Links) -> dict[str, Any]:
    """The allocator gives back what it has reserved when it has to, but that costs time."""
    if summary.peak_allocated_bytes is None:
        return {}
    beside, fit = beside_the_allocator(layout_of(case)), None
    needed = summary.peak_allocated_bytes + beside
    if links.memory_gib is not None:
        room = links.memory_gib * 2**30
        roomy = (summary.peak_reserved_bytes or 0) + beside <= room
        fit = "no" if needed > room else "yes" if roomy else "tight"
    return {"forecast_memory_bytes": needed, "forecast_fit": fit}


def _warnings(result: Result, links: Links) -> Iterator[Notice]:
    if links.gpu and links.gpu.lower() not in result.device.lower():
        text = f"The network is for {links.gpu}, and compute was measured on {result.device}."
        yield warning("network_of_other_devices", text)
    if result.summary.forecast_fit == "no":
        needed = size(result.summary.forecast_memory_bytes)
        text = (
            f"A rank needs about {needed}, and a GPU of the cluster has {links.memory_gib:g} GiB."
        )
        yield warning("does_not_fit", text)
