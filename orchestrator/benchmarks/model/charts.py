"""Charts of models: throughput against memory, scaling, ranks by steps, breakdowns and more."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy

from ...display import charts
from ...display.charts import Chart, Styles, Trace, View, axis, chart, literal, points
from ...display.text import amount, duration, joined, number
from ...results.metrics import METRICS
from ...results.records import Ranks
from ...results.stats import grouped
from ..cases import CaseResults, Cases, Mark
from ..labels import SAMPLING, labels, without
from ..ranking import ReportCases, error_bars_of, families, short_labels
from .ranking import CONFIGURATION, SHARED_CAVEAT, rate_metric, unit_of

_MOST_LABELLED, _MOST_LINES = 10, 12
_ANY_SIZE = ("world_size", "oversubscribe", "breakdown", "profile", "check", "device", *SAMPLING)
# For a bar chart: its title, as many cases as fit, and their names.
Rows = tuple[str, Cases, list[str]]
TIME_PARTS = {"forward": "forward_ms", "backward": "backward_ms", "optimizer": "optimizer_ms"}
_MEMORY_PARTS = {
    "parameters": "parameter_bytes",
    "gradients": "gradient_bytes",
    "optimizer state": "optimizer_bytes",
    "activations": "activation_bytes",
}
# A page must stay small enough to open.
_MOST_RANKS, _MOST_STEPS, _MOST_CELLS = 256, 400, 400_000


def trade_off(cases: Cases) -> Chart:
    sized, styles = [entry for entry in cases if entry.memory], Styles()
    views = (
        _trade_off(title, own, field, styles)
        for title, own in families(sized, CONFIGURATION).items()
        if len(own) > 1 and (field := rate_metric(own))
    )
    caption = (
        "Up and to the left is better. The dotted line joins the cases that no other beats in "
        "both, and bars are 95% intervals over launches."
    )
    return chart("trade-off", "Throughput against memory", caption, views)


def _trade_off(title: str, entries: Cases, field: str, styles: Styles) -> View:
    name, unit = dict(zip(entries, short_labels(entries), strict=True)), unit_of(field)
    scale, size_unit = _size_unit(max(entry.memory or 0 for entry in entries))
    place = {e: ((e.memory or 0) / scale, e.summary.value(field)) for e in entries}
    front: list[tuple[float, float]] = []
    for size, rate in sorted(place.values(), key=lambda at: (at[0], -at[1])):
        if not front or rate > front[-1][1]:
            front.append((size, rate))
    line = {"color": charts.GREY, "dash": "dot", "width": 1, "shape": "hv"}
    x, y = zip(*front, strict=True)
    traces = [points(x, y, [], mode="lines", line=line, showlegend=False, hoverinfo="skip")]
    few = len(entries) <= _MOST_LABELLED
    kinds = grouped(entries, lambda e: name[e] if few else f"{e.case.strategy} {e.case.executor}")
    for kind, own in kinds.items():
        x, y = zip(*map(place.__getitem__, own), strict=True)
        hover = ([name[e], f"{number(place[e][1])} {unit}", amount(e.memory or 0)] for e in own)
        style = styles.of(kind, 12 if few else 7)
        traces.append(points(x, y, hover, mode="markers", **style, **error_bars_of(own, y)))
    where = "host" if entries[0].case.device == "cpu" else "GPU"
    layout = {
        "xaxis": axis(f"Peak {where} memory of a rank, {size_unit}", **charts.around(front[0][0])),
        "yaxis": axis(
            f"{unit.capitalize()} of the whole job",
            rangemode="nonnegative",
            **charts.around(front[-1][1]),
        ),
    }
    return View(
        title, traces, layout, joined(Mark.SHARED_GPU in entries[0].marks and SHARED_CAVEAT)
    )


def _size_unit(largest_bytes: int) -> tuple[int, str]:
    return (2**30, "GiB") if largest_bytes > 2**30 else (2**20, "MiB")


def scaling(cases: Cases, rates: str = "{}_per_s") -> Chart:
    caption = (
        "Efficiency is the throughput of a rank over that in the smallest job of its line, and "
        "dashes show perfect scaling. Ranks that shared a GPU are left out."
    )
    return chart("scaling", "Scaling", caption, _scaling_views(cases, rates, Styles()))


def _scaling_views(cases: Cases, rates: str, styles: Styles) -> Iterator[View]:
    apart = [e for e in cases if Mark.SHARED_GPU not in e.marks]
    for title, family in families(apart, CONFIGURATION).items():
        if not (field := rate_metric(family, rates)):
            continue
        for manner, lines in grouped(_lines(family), _manner).items():
            hidden = ("model.", "world_size", *SAMPLING)
            names = labels([line[0] for line in lines], hidden)
            for more, own in charts.batches(list(zip(names, lines, strict=True)), _MOST_LINES):
                yield _scaling(f"{title}, {manner}{more}", own, field, styles)


def _lines(entries: Cases) -> list[list[CaseResults]]:
    """Jobs whose commands differ only in their size. Much else follows from that by itself."""

    def command(entry: CaseResults) -> Any:
        return entry.case.strategy, entry.case.executor, without(entry.typed, _ANY_SIZE)

    def by_hand(entry: CaseResults) -> Any:
        """The user has divided one global batch for each size."""
        rest = without(entry.typed, (*_ANY_SIZE, "batch_size", "grad_accum"))
        return command(entry)[:2], rest, entry.case.global_batch_size

    lines, left = [], list(entries)
    for key in (command, by_hand):
        groups, left = grouped(left, key).values(), []
        for own in groups:
            sizes = {entry.case.world_size: entry for entry in own}
            if len(sizes) > 1:
                lines.append([sizes[size] for size in sorted(sizes)])
            else:
                left += own
    return lines


def _manner(line: Cases) -> str:
    strong = len({entry.case.global_batch_size for entry in line}) == 1
    return "the same global batch" if strong else "a global batch that grows"


def _scaling(title: str, lines: Sequence[tuple[str, Cases]], field: str, styles: Styles) -> View:
    forecast, unit = METRICS[field].up_to, unit_of(field)
    traces: list[Trace] = []
    for name, own in lines:
        ranks = [entry.case.world_size for entry in own]
        lows = [entry.summary.value(field) for entry in own]
        highs = [entry.summary.value(forecast or field) or 0 for entry in own]
        estimates = [entry.summary.value(field.removesuffix("_low")) for entry in own]
        rates = [rate or (a + b) / 2 for rate, a, b in zip(estimates, lows, highs, strict=True)]
        ideal = [rates[0] * size / ranks[0] for size in ranks]
        shares = [rate / perfect for rate, perfect in zip(rates, ideal, strict=True)]
        hover = [
            [name, f"{size} ranks: {number(rate)} {unit}", f"efficiency {share:.1%}"]
            for size, rate, share in zip(ranks, rates, shares, strict=True)
        ]
        style = styles.of(name, legendgroup=str(len(traces)))
        spans = [high - rate for high, rate in zip(highs, rates, strict=True)]
        below = [rate - low for low, rate in zip(lows, rates, strict=True)]
        error_y = {"array": spans, "arrayminus": below, "symmetric": False}
        bars = {"error_y": error_y} if forecast else error_bars_of(own, rates)
        dashed = {"line": style["line"] | {"dash": "dash", "width": 1}, "showlegend": False}
        traces += [
            points(ranks, rates, hover, **style, **bars),
            points(ranks, ideal, [], **style | dashed, mode="lines", hoverinfo="skip"),
            points(ranks, shares, hover, **style, xaxis="x2", yaxis="y2", showlegend=False),
        ]
    sizes = sorted({entry.case.world_size for _, own in lines for entry in own})
    efficiency = "FORECAST efficiency" if forecast else "Efficiency"
    layout = {
        "xaxis": charts.log_axis("Ranks", tickvals=sizes, domain=[0, 0.45]),
        "yaxis": charts.log_axis(f"{METRICS[field].label} of the whole job"),
        "xaxis2": charts.log_axis("Ranks", tickvals=sizes, domain=[0.57, 1], anchor="y2"),
        "yaxis2": axis(efficiency, tickformat=".0%", rangemode="tozero", anchor="x2"),
    }
    caption = "FORECAST, not measured: bars span no overlap to full overlap." if forecast else ""
    if lines[0][1][0].case.device == "cpu" and not forecast:
        caption = "On the CPU, the ranks of a node divide its cores among them."
    return View(title, traces, layout, caption)


def in_rows(cases: Cases) -> Iterator[Rows]:
    """Family by family."""
    for title, family in families(cases, CONFIGURATION).items():
        for more, own in charts.batches(family, charts.MOST_BARS):
            yield title + more, own, short_labels(own)


def time_chart(views: Iterable[View]) -> Chart:
    """Measured and emulated jobs share it, so each view says what its bars mean."""
    return chart("time-breakdown", "Where the time goes", "Of the rank that works longest.", views)


def time_breakdown(cases: Cases) -> Chart:
    known = (c for c in cases if any(map(c.summary.value, [*TIME_PARTS.values(), "compute_ms"])))
    return time_chart(_measured_time(*own) for own in in_rows(list(known)))


def _measured_time(title: str, cases: Cases, names: Sequence[str]) -> View:
    alone = [case.summary.compute_ms if case.case.world_size > 1 else None for case in cases]
    traces = [*time_bars(cases, TIME_PARTS), *time_marks("whole step", [c.time for c in cases])]
    traces += time_marks("without communication", alone, "x")
    caption = joined(
        any(case.case.world_size > 1 for case in cases)
        and "Waits for collectives lie inside the parts.",
        any(case.summary.bubble_share for case in cases)
        and "A pipeline's bubble lies outside them.",
    )
    return stacked(title, names, traces, "ms", caption)


def time_bars(cases: Cases, parts: Mapping[str, str]) -> Iterator[Trace]:
    for (name, field), colour in zip(parts.items(), charts.COLOURS, strict=False):
        if any(values := [case.summary.value(field) for case in cases]):
            yield charts.bars(name, values, map(duration, values), colour)


def time_marks(name: str, values: Sequence[float | None], symbol: str = "diamond") -> list[Trace]:
    return [charts.row_marks(name, values, map(duration, values), symbol)] if any(values) else []


def stacked(
    title: str, names: Sequence[str], traces: Sequence[Trace], unit: str, caption: str = ""
) -> View:
    layout = {
        "barmode": "stack",
        "height": charts.rows_height(len(names)),
        "xaxis": axis(unit, rangemode="tozero"),
        "yaxis": charts.rows_axis(names),
    }
    return View(title, traces, layout, caption)


def memory_breakdown(cases: Cases) -> Chart:
    caption = (
        "The parts peak at different moments and leave out temporaries, so they do not add up to "
        "the peak. On the CPU the peak is the whole process, and is not drawn."
    )
    known = (case for case in cases if any(map(case.summary.value, _MEMORY_PARTS.values())))
    views = (_memory(*own) for own in in_rows(list(known)))
    return chart("memory-breakdown", "Where the memory goes", caption, views)


def _memory(title: str, cases: Cases, names: Sequence[str]) -> View:
    largest = max(c.summary.value(name) or 0 for c in cases for name in _MEMORY_PARTS.values())
    scale, unit = _size_unit(largest)

    def column(field: str) -> tuple[list[float | None], list[str]]:
        values = [case.summary.value(field) for case in cases]
        return [own and own / scale for own in values], [c.summary.text(field) for c in cases]

    parts = zip(_MEMORY_PARTS.items(), charts.COLOURS, strict=False)
    traces = [charts.bars(name, *column(field), colour) for (name, field), colour in parts]
    traces.append(charts.row_marks("peak", *column("peak_allocated_bytes"), "diamond"))
    return stacked(title, names, [trace for trace in traces if any(trace["x"])], unit)


def metric_bars(name: str, cases: Cases, field: str, colour: int, **more: Any) -> Trace:
    """With each value written in its bar, or beside it."""
    values = [case.summary.value(field) for case in cases]
    texts = [case.summary.text(field) for case in cases]
    written = {"text": list(map(literal, texts)), "textangle": 0, "cliponaxis": False}
    written["insidetextanchor"] = "start"
    return charts.bars(name, values, texts, charts.COLOURS[colour], **written, **more)


def generation(cases: Cases) -> Chart:
    caption = "Means over the timed requests. The first token includes the prefill of the prompt."
    views = (_generation(*own) for own in in_rows([c for c in cases if c.summary.ttft_ms]))
    return chart("generation", "Generation", caption, views)


def _generation(title: str, cases: Cases, names: Sequence[str]) -> View:
    tails = [f"{c.summary.text('tpot_ms')}, p99 {c.summary.text('tpot_ms_p99')}" for c in cases]
    traces = [
        metric_bars("first token", cases, "ttft_ms", 0, showlegend=False),
        metric_bars("later token", cases, "tpot_ms", 2, showlegend=False, **charts.SECOND),
    ]
    traces[1]["text"] = tails
    layout = charts.two_panels(names, "Time to the first token, ms", "Time per later token, ms")
    return View(title, traces, layout)


def energy(cases: Cases, groups: Callable[[Cases], Iterable[Rows]] = in_rows) -> Chart:
    caption = "Measured by NVML on every GPU's board, without the host or the network."
    why = dict.fromkeys(filter(None, (case.summary.no_energy for case in cases)))
    left_out = f"Some cases have no reading: {'; '.join(why)}." if why else ""
    views = (_energy(*own, left_out) for own in groups([c for c in cases if c.summary.energy_j]))
    return chart("energy", "Energy", caption, views)


def _energy(title: str, cases: Cases, names: Sequence[str], caption: str) -> View:
    traces, joules = (
        [metric_bars("energy", cases, "energy_j", 1, showlegend=False)],
        f"Joules per {cases[0].step_name}",
    )
    if not any(case.summary.tokens_per_j for case in cases):
        return stacked(title, names, traces, joules, caption)
    traces += [metric_bars("tokens/J", cases, "tokens_per_j", 2, showlegend=False, **charts.SECOND)]
    return View(title, traces, charts.two_panels(names, joules, "Tokens per joule"), caption)


def expert_load(cases: Cases, page: ReportCases) -> Chart:
    caption = (
        "Tokens over the mean, so 1x is balanced. Under expert parallelism, the other ranks wait "
        "for the busiest one."
    )
    routed = charts.batches([case for case in cases if case.summary.expert_load], charts.MOST_BARS)
    views = (
        _expert_load(f"Mixtures of experts{more}", own, page.names(own)) for more, own in routed
    )
    return chart("experts", "Expert load", caption, views)


def _expert_load(title: str, cases: Cases, names: Sequence[str]) -> View:
    fields = ("expert_load", "expert_rank_load")
    traces = [metric_bars(METRICS[own].label, cases, own, at) for at, own in enumerate(fields)]
    line = {"color": charts.INK, "dash": "dot", "width": 1}
    layout = {
        "height": charts.rows_height(len(names), 56),
        "xaxis": axis("Load over the mean", ticksuffix="x", rangemode="tozero"),
        "yaxis": charts.rows_axis(names),
        "shapes": [
            {"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper"} | {"line": line}
        ],
    }
    return View(title, [trace for trace in traces if any(trace["x"])], layout)


def heat_maps(cases: Cases, page: ReportCases) -> Chart:
    caption = "One launch of each case, those with a straggler first."
    return chart("ranks", "Ranks by steps", caption, _heat_maps(cases, page))


def _heat_maps(cases: Cases, page: ReportCases) -> Iterator[View]:
    launches = {c: min(c.good, key=lambda r: r.summary.straggler_rank is None) for c in cases}
    stragglers = {case: launches[case].summary.straggler_rank for case in cases}
    cells = 0
    for case in sorted(cases, key=lambda c: (stragglers[c] is None, -c.case.world_size)):
        ranks = list(launches[case].ranks)
        if len({len(rank.step_ms) for rank in ranks}) == 1 and ranks[0].step_ms:
            cells += min(len(ranks), _MOST_RANKS) * min(len(ranks[0].step_ms), _MOST_STEPS)
            if cells > _MOST_CELLS:
                return
            yield _heat_map(page.full(case), ranks, stragglers[case])


def _heat_map(title: str, ranks: Ranks, straggler: int | None) -> View:
    times = numpy.array([rank.step_ms for rank in ranks])
    if len(ranks) == 1 and times.size <= _MOST_STEPS:
        return _one_rank(title, times[0].tolist())
    waits = all(len(rank.wait_ms or ()) == times.shape[1] for rank in ranks)
    if waits:
        times -= numpy.array([rank.wait_ms for rank in ranks])
        caption = "The time that each rank works in a step before it waits for the others."
    else:
        caption = "Whole steps. Ranks wait for each other, so a slow one may not stand out."
    starts = [
        numpy.arange(0, size, math.ceil(size / most))
        for size, most in zip(times.shape, (_MOST_RANKS, _MOST_STEPS), strict=True)
    ]
    worst = numpy.maximum.reduceat(numpy.maximum.reduceat(times, starts[0], 0), starts[1], 1)
    caption = joined(
        caption,
        worst.shape != times.shape and "A cell has the longest of its neighbours.",
        straggler is not None and f"Rank {straggler} is a straggler.",
    )
    # A colour scale fitted to the data would make a spread of 0.1% look large.
    middle = float(numpy.median(times))
    trace = {
        "type": "heatmap",
        "x": starts[1].tolist(),
        "y": [ranks[at].rank for at in starts[0]],
        "z": [[float(f"{value:.4g}") for value in row] for row in worst.tolist()],
        "zmin": min(float(times.min()), 0.95 * middle),
        "zmax": max(float(times.max()), 1.1 * middle),
        "colorscale": [[0, "#fffbe6"], [0.4, "#fdc877"], [0.7, "#e8603c"], [1, "#7f0000"]],
        "colorbar": {"title": {"text": "ms"}, "thickness": 14},
        "hovertemplate": "rank %{y}, step %{x}: %{z} ms<extra></extra>",
    }
    plain = {"showgrid": False, "zeroline": False}
    layout = {
        "height": min(560, 190 + 30 * len(worst)),
        "xaxis": axis("Timed step", dtick=max(1, round(times.shape[1] / 8)), **plain),
        "yaxis": axis("Rank", autorange="reversed", dtick=math.ceil(len(ranks) / 16), **plain),
    }
    return View(title, [trace], layout, caption)


def _one_rank(title: str, step_ms: Sequence[float]) -> View:
    hover = {"hovertemplate": "step %{x}: %{y:,.4r} ms<extra></extra>"}
    rounded = [float(f"{ms:.6g}") for ms in step_ms]
    trace = points(range(len(rounded)), rounded, [], marker={"color": charts.COLOURS[0]}, **hover)
    layout = {"height": 280, "xaxis": axis("Timed step", zeroline=False), "yaxis": axis("ms")}
    return View(title, [trace], layout, "It has one rank.")
