"""Charts of operators: latency and speed-up against size, and the roofline."""

import math
from collections.abc import Callable, Sequence

from ...display import charts
from ...display.charts import Chart, Styles, Trace, View, axis, chart, log_axis, points
from ...display.units import duration, number
from ...results.stats import grouped
from ..cases import CaseResults
from ..ranking import error_bars_of, families
from .plan import timer_of
from .ranking import OF_AN_OPERATOR


def latency(cases: Sequence[CaseResults], styles: Styles) -> Chart:
    views = (_latency(title, own, styles) for title, own in families(cases, OF_AN_OPERATOR).items())
    caption = "The median time of a call, and the speed-up over the reference at the same shape."
    return chart("latency", "Latency against size", caption, views)


def _size(entries: Sequence[CaseResults]) -> tuple[str, Callable[[CaseResults], int]]:
    """The one side of the shape that varies, or else the product of all."""
    shapes = [entry.case.shape or () for entry in entries]
    if len(set(map(len, shapes))) == 1:
        varying = [at for at, side in enumerate(zip(*shapes, strict=True)) if len(set(side)) > 1]
        if len(varying) == 1:
            sides = ("N" if at in varying else str(side) for at, side in enumerate(shapes[0]))
            return f"N, in {' x '.join(sides)}", lambda e: max(1, (e.case.shape or ())[varying[0]])
    return "Elements of the shape", lambda entry: max(1, math.prod(entry.case.shape or ()))


def _about(entry: CaseResults) -> list[str]:
    speedup = entry.summary.speedup
    gain = f", {number(speedup, 3)}x {entry.summary.reference}" if speedup else ""
    what = (
        entry.case.workload,
        entry.settings.get("op.inputs") or entry.settings.get("shape"),
        entry.case.variant,
    )
    return [" ".join(filter(None, what)), duration(entry.time) + gain]


def _latency(title: str, entries: Sequence[CaseResults], styles: Styles) -> View:
    timer = timer_of(entries[0].case)
    scale, unit = (1, "ms") if min(entry.time for entry in entries) > 1 else (1e3, "µs")
    what = f"{timer.name.capitalize()} time, {timer.cache} cache, {unit}"
    if len({(e.settings.get("shape"), e.settings.get("op.inputs")) for e in entries}) == 1:
        return _one_shape(title, entries, scale, what, styles)
    traces: list[Trace] = []
    size, size_of = _size(entries)
    for variant, own in grouped(entries, lambda entry: str(entry.case.variant)).items():
        own.sort(key=size_of)
        x, hover = list(map(size_of, own)), list(map(_about, own))
        times = [entry.time * scale for entry in own]
        style = styles.of(variant, 8 if len(own) < 50 else 4, legendgroup=str(len(traces)))
        gains = [entry.summary.speedup for entry in own]
        traces += [
            points(x, times, hover, **style, **error_bars_of(own, times)),
            points(x, gains, hover, **style, xaxis="x2", yaxis="y2", showlegend=False),
        ]
    layout = {
        "xaxis": log_axis(size, domain=[0, 0.45]),
        "yaxis": log_axis(what),
        "xaxis2": log_axis(size, domain=[0.57, 1], anchor="y2"),
        "yaxis2": axis("Speed-up", ticksuffix="x", rangemode="tozero", anchor="x2"),
    }
    return View(title, traces, layout)


def _one_shape(
    title: str, entries: Sequence[CaseResults], scale: float, what: str, styles: Styles
) -> View:
    names = [str(entry.case.variant) for entry in entries]
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [entry.time * scale for entry in entries],
        "y": list(range(len(entries))),
        "text": [charts.literal(_about(entry)[1]) for entry in entries],
        "marker": {"color": [styles.of(name)["marker"]["color"] for name in names]},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    layout = {"height": charts.rows_height(len(names)), "xaxis": axis(what)}
    caption = f"At one shape, {entries[0].settings.get('shape', 'its own')}."
    return View(title, [trace], layout | {"yaxis": charts.rows_axis(names)}, caption)


def roofline(cases: Sequence[CaseResults], styles: Styles) -> Chart:
    rated = [e for e in cases if e.summary.value("tflops_per_s") and e.summary.value("gb_per_s")]
    peaks = grouped(rated, lambda e: (e.device, e.summary.peak_tflops, e.summary.peak_gb_per_s))
    caption = (
        "FLOPs and bytes are those that the operator needs, whatever a variant really moves. "
        "Under the slope memory is the limit, and under the flat part arithmetic."
    )
    views = (_roofline(*key, own, styles) for key, own in peaks.items())
    return chart("roofline", "Roofline", caption, views)


def _roofline(
    device: str,
    tflops: float | None,
    gb_per_s: float | None,
    entries: Sequence[CaseResults],
    styles: Styles,
) -> View:
    def intensity(entry: CaseResults) -> float:
        return entry.summary.value("tflops_per_s") * 1e3 / entry.summary.value("gb_per_s")

    traces = []
    for variant, own in grouped(entries, lambda entry: str(entry.case.variant)).items():
        x, y = list(map(intensity, own)), [entry.summary.value("tflops_per_s") for entry in own]
        hover = (
            [
                *_about(entry),
                f"{number(rate)} TFLOP/s, {number(entry.summary.value('gb_per_s'))} GB/s",
            ]
            for entry, rate in zip(own, y, strict=True)
        )
        traces.append(points(x, y, hover, mode="markers", opacity=0.8, **styles.of(variant)))
    layout = {"xaxis": log_axis("FLOPs for each byte"), "yaxis": log_axis("TFLOP/s")}
    if not (tflops and gb_per_s):
        return View(device, traces, layout, "No roof is known. Give peak_tflops and peak_gb_per_s.")
    ridge, seen = tflops * 1e3 / gb_per_s, list(map(intensity, entries))
    x = [min(*seen, ridge) / 2, ridge, max(*seen, ridge) * 2]
    roof = f"{tflops:g} TFLOP/s, {gb_per_s:g} GB/s"
    line = {"color": "#222", "width": 1.5}
    y = [min(tflops, at * gb_per_s / 1e3) for at in x]
    traces.append(points(x, y, [[roof]] * 3, mode="lines", line=line, name=f"peak: {roof}"))
    return View(f"{device}, {roof}", traces, layout)
