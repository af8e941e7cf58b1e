"""A job's breakdown from those of its ranks, and the forecast of an emulated one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..records.case import Case
from ..records.layout import Layout
from ..records.network import Links
from ..records.result import RankResult, Summary
from .forecast import lanes_ms, schedule_ms


def with_breakdown(summary: Summary, case: Case, ranks: Sequence[RankResult]) -> Summary:
    """The parts of a step are those of the rank that works longest."""
    stages = _slowest_of_each_stage(case, ranks)
    busiest = max(stages, key=_compute_ms)
    compute_ms = _step_ms(case, stages, list(map(_compute_ms, stages)))
    kinds: dict[str, dict[str, int]] = {}
    for message in busiest.collectives or ():
        total = kinds.setdefault(message["kind"], {"count": 0, "bytes": 0})
        total["count"] += message["count"]
        total["bytes"] += message["count"] * message["bytes"]
    measured = summary.step_ms_mean if case.processes > 1 else None
    return replace(
        summary,
        forward_ms=busiest.forward_ms,
        backward_ms=busiest.backward_ms,
        optimizer_ms=busiest.optimizer_ms,
        compute_ms=compute_ms,
        bubble_ms=compute_ms - _compute_ms(busiest) if len(stages) > 1 else None,
        exposed_ms=None if measured is None else measured - compute_ms,
        collectives=kinds,
    )


def with_forecast(
    summary: Summary, case: Case, stages: Sequence[RankResult], peak_tflops: float | None
) -> Summary:
    """From full overlap to none. `stages` are the ranks that were played."""
    assert case.emulation is not None
    data, first = Layout.of(case).data, stages[0]
    flops = first.flops_per_step and first.flops_per_step * data
    summary = replace(summary, flops_per_step=flops)
    if case.emulation["network"] is None:
        return summary
    links = Links.from_json(case.emulation["network"])
    sent = [stage.collectives or [] for stage in stages]
    lanes = [lanes_ms(messages, links) for messages in sent]
    repeated = [lanes_ms([m for m in messages if not m["once"]], links) for messages in sent]
    both = list(zip(map(_compute_ms, stages), repeated, strict=True))
    # What is sent once a step, as gradients are, does not pass from stage to stage.
    low = _step_ms(case, stages, [max([own, *rest]) for own, rest in both])
    low = max([low, *(ms for each in lanes for ms in each)])
    high = _step_ms(case, stages, [own + sum(rest) for own, rest in both])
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
    return replace(
        summary,
        forecast_communication_ms=max(sum(each, 0.0) for each in lanes),
        forecast_step_ms_low=low,
        forecast_step_ms_high=high,
        peak_tflops=peak_tflops if amounts["mfu"] else None,
        **rates,
    )


def _slowest_of_each_stage(case: Case, ranks: Sequence[RankResult]) -> list[RankResult]:
    layout = Layout.of(case)
    return [
        max((rank for rank in ranks if layout.stage(rank.rank) == stage), key=_compute_ms)
        for stage in range(layout.pipeline)
    ]


def _compute_ms(rank: RankResult) -> float:
    assert rank.compute_ms is not None
    return rank.compute_ms


def _step_ms(case: Case, stages: Sequence[RankResult], busy_ms: Sequence[float]) -> float:
    once_ms = [min(stage.optimizer_ms or 0.0, _compute_ms(stage)) for stage in stages]
    return schedule_ms(busy_ms, once_ms, case.grad_accum)
