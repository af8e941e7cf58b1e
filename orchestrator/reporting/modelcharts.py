"""Throughput against memory, scaling, and the breakdowns of time and memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..analysis.entries import Entry
from ..analysis.naming import SAMPLING, grouped, labels, without
from ..analysis.units import amount, duration, number
from . import charts
from .charts import Chart, Styles, Trace, View, axis, chart, literal, points
from .findings import CONFIGURATION, rate_field, unit_of
from .shown import Shown, families, short_labels

_MOST_LABELLED, _MOST_BARS, _MOST_LINES = 10, 24, 12
_ANY_SIZE = ("world_size", "oversubscribe", "breakdown", "profile", "check", "device", *SAMPLING)
_TIME_PARTS = {"forward": "forward_ms", "backward": "backward_ms", "optimizer": "optimizer_ms"}
_MEMORY_PARTS = {
    "parameters": "parameter_bytes",
    "gradients": "gradient_bytes",
    "optimizer state": "optimizer_bytes",
    "activations": "activation_bytes",
}


def trade_off(shown: Shown, styles: Styles) -> Chart:
    sized = [entry for entry in shown.timed("model") if entry.figure("memory")]
    views = (
        _trade_off(title, own, field, styles)
        for title, own in families(sized, CONFIGURATION).items()
        if len(own) > 1 and (field := rate_field(own))
    )
    caption = (
        "Up and to the left is better. The dotted line joins the cases that no other beats in "
        "both, and bars are 95% intervals over launches."
    )
    return chart("trade-off", "Throughput against memory", caption, views)


def _trade_off(title: str, entries: Sequence[Entry], field: str, styles: Styles) -> View:
    name = dict(zip(entries, short_labels(entries), strict=True))
    place = {e: (e.figure("memory") / 2**30, e.summary[field]) for e in entries}
    front: list[tuple[float, float]] = []
    for gib, rate in sorted(place.values(), key=lambda at: (at[0], -at[1])):
        front += [(gib, rate)] * (not front or rate > front[-1][1])
    line = {"color": charts.GREY, "dash": "dot", "width": 1, "shape": "hv"}
    x, y = zip(*front, strict=True)
    traces = [points(x, y, [], mode="lines", line=line, showlegend=False, hoverinfo="skip")]
    few = len(entries) <= _MOST_LABELLED
    kinds = grouped(
        entries, lambda e: name[e] if few else f"{e.case['strategy']} {e.case['executor']}"
    )
    for kind, own in kinds.items():
        x, y = zip(*map(place.__getitem__, own), strict=True)
        hover = (
            [name[e], f"{number(place[e][1])} {unit_of(field)}", amount(e.figure("memory"))]
            for e in own
        )
        style = styles.of(kind, 12 if few else 7)
        traces.append(points(x, y, hover, mode="markers", **style, **charts.error_bars(own, y)))
    where = "host" if entries[0].case["device"] == "cpu" else "GPU"
    layout = {
        "xaxis": axis(f"Peak {where} memory of a rank, GiB"),
        "yaxis": axis(f"{unit_of(field).capitalize()} of the whole job", rangemode="nonnegative"),
    }
    return View(title, traces, layout)


def scaling(shown: Shown, styles: Styles) -> Chart:
    caption = (
        "Efficiency is the throughput of a rank over that in the smallest job of its line, and "
        "dashes show perfect scaling. Ranks that shared a GPU are left out."
    )
    return chart("scaling", "Scaling", caption, _scaling_views(shown, styles))


def _scaling_views(shown: Shown, styles: Styles) -> Iterator[View]:
    apart = [e for e in shown.timed("model", "emulation") if "SHARED GPU" not in e.marks]
    for title, family in families(apart, CONFIGURATION).items():
        forecast = family[0].kind == "emulation"
        known = [e for e in family if not forecast or e.summary["forecast_step_ms_low"]]
        if not (field := rate_field(known, *(("forecast_", "_low") if forecast else ()))):
            continue
        for manner, lines in grouped(_lines(known), _manner).items():
            hidden = ("model", "model.path", "model.id", "world_size", *SAMPLING)
            names = labels([line[0].settings for line in lines], hidden)
            for start in range(0, len(lines), _MOST_LINES):
                own = list(zip(names, lines, strict=True))[start : start + _MOST_LINES]
                more = f" ({start // _MOST_LINES + 1})" * (start > 0)
                yield _scaling(f"{title}, {manner}{more}", own, field, styles)


def _lines(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Jobs whose commands differ only in their size. Much else follows from that by itself."""

    def command(entry: Entry) -> Any:
        return entry.case["strategy"], entry.case["executor"], without(entry.typed, _ANY_SIZE)

    def by_hand(entry: Entry) -> Any:
        """The user has divided one global batch for each size."""
        rest = without(entry.typed, (*_ANY_SIZE, "batch_size", "grad_accum"))
        return command(entry)[:2], rest, entry.case["global_batch_size"]

    lines, left = [], list(entries)
    for key in (command, by_hand):
        groups, left = grouped(left, key).values(), []
        for own in groups:
            sizes = {entry.case["world_size"]: entry for entry in own}
            if len(sizes) > 1:
                lines.append([sizes[size] for size in sorted(sizes)])
            else:
                left += own
    return lines


def _manner(line: Sequence[Entry]) -> str:
    strong = len({entry.case["global_batch_size"] for entry in line}) == 1
    return "the same global batch" if strong else "a global batch that grows"


def _scaling(
    title: str, lines: Sequence[tuple[str, Sequence[Entry]]], field: str, styles: Styles
) -> View:
    forecast, unit = field.startswith("forecast"), unit_of(field)
    traces: list[Trace] = []
    for name, own in lines:
        ranks = [entry.case["world_size"] for entry in own]
        lows = [entry.summary[field] for entry in own]
        highs = [entry.summary[field.replace("_low", "_high")] or 0 for entry in own]
        rates = [(low + high) / 2 for low, high in zip(lows, highs, strict=True)]
        ideal = [rates[0] * size / ranks[0] for size in ranks]
        shares = [rate / perfect for rate, perfect in zip(rates, ideal, strict=True)]
        hover = [
            [name, f"{size} ranks: {number(rate)} {unit}", f"efficiency {share:.1%}"]
            for size, rate, share in zip(ranks, rates, shares, strict=True)
        ]
        style = styles.of(name, legendgroup=str(len(traces)))
        spans = [high - rate for high, rate in zip(highs, rates, strict=True)]
        bars = {"error_y": {"array": spans}} if forecast else charts.error_bars(own, rates)
        dashed = {"line": style["line"] | {"dash": "dash", "width": 1}, "showlegend": False}
        traces += [
            points(ranks, rates, hover, **style, **bars),
            points(ranks, ideal, [], **style | dashed, mode="lines", hoverinfo="skip"),
            points(ranks, shares, hover, **style, xaxis="x2", yaxis="y2", showlegend=False),
        ]
    sizes = sorted({entry.case["world_size"] for _, own in lines for entry in own})
    prefix = "FORECAST " * forecast
    layout = {
        "xaxis": charts.log_axis("Ranks", tickvals=sizes, domain=[0, 0.45]),
        "yaxis": charts.log_axis(
            f"{prefix}{unit if forecast else unit.capitalize()} of the whole job"
        ),
        "xaxis2": charts.log_axis("Ranks", tickvals=sizes, domain=[0.57, 1], anchor="y2"),
        "yaxis2": axis(
            "FORECAST efficiency" if forecast else "Efficiency",
            tickformat=".0%",
            rangemode="tozero",
            anchor="x2",
        ),
    }
    caption = "FORECAST, not measured: bars run from no overlap to full overlap." * forecast
    if lines[0][1][0].case["device"] == "cpu" and not forecast:
        caption = "On the CPU, the ranks of a node divide its cores among them."
    return View(title, traces, layout, caption)


def time_breakdown(shown: Shown) -> Chart:
    caption = (
        "Of the rank that works longest. Waits for collectives lie inside the parts; the cross "
        "marks the step without communication."
    )
    views = _stacks(shown, _TIME_PARTS, "time")
    return chart("time-breakdown", "Where the time goes", caption, views)


def memory_breakdown(shown: Shown) -> Chart:
    caption = (
        "The parts peak at different moments and leave out temporaries, so they do not add up to "
        "the peak. On the CPU the peak is the whole process, and is not drawn."
    )
    views = _stacks(shown, _MEMORY_PARTS, "memory")
    return chart("memory-breakdown", "Where the memory goes", caption, views)


def _stacks(shown: Shown, parts: Mapping[str, str], metric: str) -> Iterator[View]:
    models = shown.timed("model", "emulation")
    known = [entry for entry in models if any(entry.summary[name] for name in parts.values())]
    for title, family in families(known, CONFIGURATION).items():
        for more, own in charts.batches(family, _MOST_BARS):
            yield _stack(title + more, own, parts, metric)


def _stack(title: str, entries: Sequence[Entry], parts: Mapping[str, str], metric: str) -> View:
    largest = max(entry.summary[name] or 0 for entry in entries for name in parts.values())
    scale, unit = (
        (1, "ms") if metric == "time" else (2**30, "GiB") if largest > 2**30 else (2**20, "MiB")
    )
    rows = list(range(len(entries)))

    def trace(name: str, values: Sequence[float | None], **options: object) -> Trace:
        told = (duration(v) if metric == "time" else amount(round(v or 0)) for v in values)
        scaled = [None if value is None else value / scale for value in values]
        return points(
            scaled, rows, ([f"{name}: {text}"] for text in told), name=literal(name), **options
        )

    traces = []
    for (name, field), colour in zip(parts.items(), charts.COLOURS, strict=False):
        values = [entry.summary[field] for entry in entries]
        if any(values):
            traces.append(
                trace(name, values, type="bar", orientation="h", marker={"color": colour})
            )
            del traces[-1]["mode"]
    if metric == "time":
        marks = {
            ("whole step", "diamond"): [e.summary["step_ms_mean"] for e in entries],
            ("without communication", "x"): [
                e.summary["compute_ms"] if e.case["world_size"] > 1 else None for e in entries
            ],
        }
    else:
        marks = {("peak", "diamond"): [e.summary["peak_allocated_bytes"] for e in entries]}
    for (name, symbol), values in marks.items():
        marker = {
            "color": "#222",
            "symbol": symbol,
            "size": 10,
            "line": {"color": "#fff", "width": 1},
        }
        traces += [trace(name, values, mode="markers", marker=marker)] * any(values)
    layout = {
        "barmode": "stack",
        "height": charts.rows_height(len(entries)),
        "xaxis": axis(unit, rangemode="tozero"),
        "yaxis": charts.rows_axis(short_labels(entries)),
    }
    return View(title, traces, layout)
