"""Inside one case: its ranks step by step, and its graphs. And each case from run to run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy

from ..analysis.entries import Entry
from ..analysis.naming import grouped
from ..analysis.units import duration, plural
from . import charts
from .charts import Chart, Styles, View, axis, chart, points
from .shown import Shown

# A page must stay small enough to open.
_MOST_RANKS, _MOST_STEPS, _MOST_CELLS, _MOST_GRAPHS, _MOST_LINES = 256, 400, 400_000, 30, 10


def heat_maps(shown: Shown) -> Chart:
    caption = "One launch of each case, those with a straggler first."
    return chart("ranks", "Ranks by steps", caption, _heat_maps(shown))


def _heat_maps(shown: Shown) -> Iterator[View]:
    launches = {
        entry: min(entry.good, key=lambda record: record["summary"]["straggler_rank"] is None)
        for entry in shown.timed("model")
    }
    order = sorted(
        launches,
        key=lambda e: (launches[e]["summary"]["straggler_rank"] is None, -e.case["world_size"]),
    )
    cells = 0
    for entry in order:
        ranks = list(launches[entry]["ranks"])
        if len({len(rank["step_ms"]) for rank in ranks}) == 1 and ranks[0]["step_ms"]:
            cells += min(len(ranks), _MOST_RANKS) * min(len(ranks[0]["step_ms"]), _MOST_STEPS)
            if cells > _MOST_CELLS:
                return
            yield _heat_map(shown.full(entry), ranks, launches[entry]["summary"]["straggler_rank"])


def _heat_map(title: str, ranks: Sequence[Mapping[str, Any]], straggler: int | None) -> View:
    times = numpy.array([rank["step_ms"] for rank in ranks])
    if len(ranks) == 1 and times.size <= _MOST_STEPS:
        return _one_rank(title, times[0].tolist())
    waits = all(len(rank["wait_ms"] or ()) == times.shape[1] for rank in ranks)
    if waits:
        times -= numpy.array([rank["wait_ms"] for rank in ranks])
        caption = "The time that each rank works in a step before it waits for the others."
    else:
        caption = (
            "Whole steps."
            + " Ranks wait for each other, so a slow one may not stand out." * (len(ranks) > 1)
        )
    starts = [
        numpy.arange(0, size, math.ceil(size / most))
        for size, most in zip(times.shape, (_MOST_RANKS, _MOST_STEPS), strict=True)
    ]
    worst = numpy.maximum.reduceat(numpy.maximum.reduceat(times, starts[0], 0), starts[1], 1)
    caption += " A cell has the longest of its neighbours." * (worst.shape != times.shape)
    caption += f" Rank {straggler} is a straggler." * (straggler is not None)
    # A scale that hugged the data would paint a spread of 0.1% as a drama.
    middle = float(numpy.median(times))
    trace = {
        "type": "heatmap",
        "x": starts[1].tolist(),
        "y": [ranks[at]["rank"] for at in starts[0]],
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


def graph_ranking(shown: Shown, styles: Styles) -> Chart:
    views = (
        _graphs(shown.full(entry), record["graph_report"], styles)
        for entry in shown.latest
        for record in entry.records
        if record["graph_report"] and record["graph_report"]["graphs"]
    )
    caption = "Each graph's estimated share, and its wall time alone under each executor."
    return chart("graphs", "Graph ranking", caption, views)


def _graphs(title: str, report: Mapping[str, Any], styles: Styles) -> View:
    graphs = report["graphs"][:_MOST_GRAPHS]
    names, rows = list(map(_graph_name, graphs)), list(range(len(graphs)))
    shares = [graph["share"] for graph in graphs]
    told = ["not timed" if share is None else f"{share:.1%}" for share in shares]
    bars = {"type": "bar", "orientation": "h", "y": rows, "cliponaxis": False}
    bars |= {"textposition": "outside", "hoverinfo": "text", "constraintext": "none"}
    traces = [
        bars | {"x": [share or 0 for share in shares], "text": told, "showlegend": False}
        | {"marker": {"color": charts.GREY}, "hoverinfo": "skip"}
    ]  # fmt: skip
    executors = list(dict.fromkeys(name for graph in graphs for name in graph["outcomes"]))
    for name in executors:
        outcomes = [graph["outcomes"].get(name) or {} for graph in graphs]
        timed = (own.get("forward_backward") or own.get("forward") or {} for own in outcomes)
        wall_ms = [own.get("wall_ms") for own in timed]
        flags = [charts.literal(", ".join(own.get("flags", ()))) for own in outcomes]
        style = styles.of(name)
        traces.append(
            bars | {"x": [ms or 0 for ms in wall_ms], "text": flags, "xaxis": "x2", "yaxis": "y2"}
            | {"name": style["name"], "marker": {"color": style["marker"]["color"]}}
            | {"hovertext": [charts.literal(f"{name}: {duration(ms)}") for ms in wall_ms]}
        )  # fmt: skip
    layout = {
        "height": charts.rows_height(len(graphs), max(36, 12 + 14 * len(executors))),
        "margin": {"r": 70},
        "xaxis": axis(f"Share of {report['share_of']}", tickformat=".1~%", domain=[0, 0.38]),
        "yaxis": charts.rows_axis(names),
        "xaxis2": axis(
            "Wall ms of a call, with backward if it has one", domain=[0.48, 1], anchor="y2"
        ),
        "yaxis2": charts.rows_axis(names) | {"showticklabels": False, "anchor": "x2"},
    }
    caption = f"{plural(len(report['graphs']), 'graph')}, {plural(len(report['breaks']), 'break')}."
    caption += f" These are the first {_MOST_GRAPHS}." * (len(report["graphs"]) > _MOST_GRAPHS)
    return View(title, traces, layout, caption)


def _graph_name(graph: Mapping[str, Any]) -> str:
    place = graph["place"]
    return f"graph {graph['name']}" + (
        f", {PurePath(place['file']).name}:{place['line']}" if place else ""
    )


def trend(shown: Shown, styles: Styles) -> Chart:
    caption = (
        "Each case's time over that in the first run that has it, with the oldest run on the left. "
        "Bars are 95% intervals of that run's own time. compare gives verdicts."
    )
    return chart("trend", "Trend", caption, _trends(shown, styles))


def _trends(shown: Shown, styles: Styles) -> Iterator[View]:
    place = {entry: at for at, run in enumerate(shown.runs) for entry in run}
    timed = (entry for entry in shown.entries if entry.figure("time"))
    series = {own[-1]: own for own in grouped(timed, lambda e: e.id).values() if len(own) > 1}
    names = [charts.literal(shown.run_name[run[0].run], 24) for run in shown.runs]
    for (_, workload), family in grouped(series, lambda e: (e.kind, e.case["workload"])).items():
        # The largest changes come first.
        family.sort(key=lambda e: -abs(math.log(e.figure("time") / series[e][0].figure("time"))))
        for more, lasts in charts.batches(family, _MOST_LINES):
            traces = [_trend(shown, series[last], place, styles) for last in lasts]
            layout = {
                "xaxis": {
                    "tickvals": list(range(len(names))),
                    "ticktext": names,
                    "zeroline": False,
                },
                "yaxis": axis(
                    "Time over the first run's", tickformat=".2f", rangemode="nonnegative"
                ),
            }
            moved = any(len({entry.device for entry in series[last]}) > 1 for last in lasts)
            yield View(workload + more, traces, layout, "The device differs between runs." * moved)


def _trend(
    shown: Shown, entries: Sequence[Entry], place: Mapping[Entry, int], styles: Styles
) -> charts.Trace:
    factors = [entry.figure("time") / entries[0].figure("time") for entry in entries]
    hover = (
        [
            shown.full(entry),
            f"{duration(entry.figure('time'))} in {entry.run}",
            f"torch {entry.environment['versions'].get('torch')} on {entry.device}",
        ]
        for entry in entries
    )
    x, style = [place[entry] for entry in entries], styles.of(shown.full(entries[-1]))
    return points(x, factors, hover, **style, **charts.error_bars(entries, factors))
