"""Charts of models: throughput against memory, scaling, ranks by steps, and breakdowns."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from .ranking import CONFIGURATION, rate_metric, unit_of

_MOST_LABELLED, _MOST_BARS, _MOST_LINES = 10, 24, 12
_ANY_SIZE = ("world_size", "oversubscribe", "breakdown", "profile", "check", "device", *SAMPLING)
_TIME_PARTS = {"forward": "forward_ms", "backward": "backward_ms", "optimizer": "optimizer_ms"}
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
    place = {e: ((e.memory or 0) / 2**30, e.summary.value(field)) for e in entries}
    front: list[tuple[float, float]] = []
    for gib, rate in sorted(place.values(), key=lambda at: (at[0], -at[1])):
        if not front or rate > front[-1][1]:
            front.append((gib, rate))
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
        "xaxis": axis(f"Peak {where} memory of a rank, GiB"),
        "yaxis": axis(f"{unit.capitalize()} of the whole job", rangemode="nonnegative"),
    }
    return View(title, traces, layout)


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
            hidden = ("model", "model.path", "model.id", "world_size", *SAMPLING)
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


def time_breakdown(cases: Cases) -> Chart:
    caption = (
        "Of the rank that works longest. Waits for collectives lie inside the parts; the cross "
        "marks the step without communication."
    )
    views = _stacks(cases, _TIME_PARTS, "time")
    return chart("time-breakdown", "Where the time goes", caption, views)


def step_parts(cases: Cases, parts: Mapping[str, str]) -> Chart:
    """For scripts, whose arguments say nothing about what compares with what."""
    batches = charts.batches(cases, _MOST_BARS)
    views = (_stack(f"Scripts{more}", own, parts, "time") for more, own in batches)
    return chart("step-parts", "The parts of a step", "Of the rank that works longest.", views)


def memory_breakdown(cases: Cases) -> Chart:
    caption = (
        "The parts peak at different moments and leave out temporaries, so they do not add up to "
        "the peak. On the CPU the peak is the whole process, and is not drawn."
    )
    views = _stacks(cases, _MEMORY_PARTS, "memory")
    return chart("memory-breakdown", "Where the memory goes", caption, views)


def _stacks(models: Cases, parts: Mapping[str, str], metric: str) -> Iterator[View]:
    known = [entry for entry in models if any(entry.summary.value(name) for name in parts.values())]
    for title, family in families(known, CONFIGURATION).items():
        for more, own in charts.batches(family, _MOST_BARS):
            yield _stack(title + more, own, parts, metric)


def _stack(title: str, entries: Cases, parts: Mapping[str, str], metric: str) -> View:
    largest = max(entry.summary.value(name) or 0 for entry in entries for name in parts.values())
    in_bytes = (2**30, "GiB") if largest > 2**30 else (2**20, "MiB")
    scale, unit = (1, "ms") if metric == "time" else in_bytes
    rows = list(range(len(entries)))

    def trace(name: str, values: Sequence[float | None], **options: object) -> Trace:
        told = (duration(v) if metric == "time" else amount(round(v or 0)) for v in values)
        scaled = [None if value is None else value / scale for value in values]
        return points(scaled, rows, ([f"{name}: {t}"] for t in told), name=literal(name), **options)

    traces = []
    for (name, field), colour in zip(parts.items(), charts.COLOURS, strict=False):
        values = [entry.summary.value(field) for entry in entries]
        if any(values):
            traces += [trace(name, values, type="bar", orientation="h", marker={"color": colour})]
            del traces[-1]["mode"]
    marks: list[Any] = [("peak", "diamond", [e.summary.peak_allocated_bytes for e in entries])]
    if metric == "time":
        marks = [("whole step", "diamond", [e.summary.step_ms_mean for e in entries])]
        alone = [e.summary.compute_ms if e.case.world_size > 1 else None for e in entries]
        marks.append(("without communication", "x", alone))
    marker = {"color": "#222", "size": 10, "line": {"color": "#fff", "width": 1}}
    for name, symbol, values in marks:
        if any(values):
            traces.append(trace(name, values, mode="markers", marker=marker | {"symbol": symbol}))
    layout = {
        "barmode": "stack",
        "height": charts.rows_height(len(entries)),
        "xaxis": axis(unit, rangemode="tozero"),
        "yaxis": charts.rows_axis(short_labels(entries)),
    }
    return View(title, traces, layout)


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
        "xaxis": axis("Timed step", dtick=max(1, round(times.shape[1] / 10)), **plain),
        "yaxis": axis("Rank", autorange="reversed", dtick=math.ceil(len(ranks) / 16), **plain),
    }
    return View(title, [trace], layout, caption)


def _one_rank(title: str, step_ms: Sequence[float]) -> View:
    hover = ([f"step {step}: {duration(ms)}"] for step, ms in enumerate(step_ms))
    trace = points(range(len(step_ms)), step_ms, hover, marker={"color": charts.COLOURS[0]})
    layout = {"height": 280, "xaxis": axis("Timed step", zeroline=False), "yaxis": axis("ms")}
    return View(title, [trace], layout, "It has one rank.")
