"""Operators in the HTML report: the best variants, latency against size, and the roofline."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

from ...display import charts
from ...display.charts import Chart, Styles, Trace, View, axis, chart, log_axis, points
from ...display.text import duration, joined, number
from ...results.metrics import BYTES
from ...results.stats import geometric_mean, grouped
from ..cases import CaseResults, Cases
from ..ranking import Headline, Ranking, error_bars_of, families
from .plan import timer_of

OF_AN_OPERATOR = ("shape", "op.inputs", "variant")
_TIE = 0.02


def rank_variants(cases: Cases) -> Iterator[Ranking]:
    """A variant without a speed-up does other work than the reference, and is not ranked."""
    for title, family in families(cases, OF_AN_OPERATOR).items():
        ranked = [case for case in family if case.summary.speedup] or family
        sizes = grouped(ranked, lambda c: (c.settings.get("shape"), c.settings.get("op.inputs")))
        headlines = []
        for metric, read in (("time", attrgetter("time")), ("memory", attrgetter("memory"))):
            shapes = (
                {str(case.case.variant): read(case) for case in own if read(case) is not None}
                for own in sizes.values()
            )
            if measured := list(filter(None, shapes)):
                headlines.append(_best_variant(metric, measured, ranked[0].summary.reference))
        yield Ranking(title, headlines)


def _best_variant(
    metric: str, shapes: Sequence[Mapping[str, float]], reference: str | None
) -> Headline:
    """By the geometric mean of times, or the sum of memory, which can be zero."""

    def share(one: str, other: str) -> float:
        both = [(own[one], own[other]) for own in shapes if one in own and other in own]
        if metric == "time":
            return geometric_mean([a / b for a, b in both] or [1.0])
        return (sum(a for a, _ in both) + 1) / (sum(b for _, b in both) + 1)

    counts = Counter(variant for own in shapes for variant in own)
    # One that fails at some shapes cannot be the best of all.
    whole = [variant for variant, count in counts.items() if count == max(counts.values())]
    best, *rest = sorted(whole, key=lambda variant: share(variant, whole[0]))
    values = [own[best] for own in shapes if best in own]
    ends = (min(values), max(values))
    texts = (duration(end) if metric == "time" else f"+{BYTES.text(end)}" for end in ends)
    shown = " to ".join(dict.fromkeys(texts))
    if len(counts) == 1:
        return Headline(metric.capitalize(), str(best), shown, "The only variant.")
    remarks = []
    if reference in counts and reference is not None and share(best, reference) < 1 - _TIE:
        part = share(best, reference)
        remarks.append(f"{shown}.")
        shown = f"{number(1 / part, 3)}x {reference}"
        if metric == "memory":
            shown = f"{'<1%' if part < 0.005 else format(part, '.0%')} of {reference}'s"
    if len(shapes) > 1:
        wins = sum(own.get(best) == min(own.values()) for own in shapes)
        how = "geometric mean" if metric == "time" else "sum"
        remarks.append(f"By the {how} over {len(shapes):,} shapes, and best at {wins:,}.")
    if close := [str(variant) for variant in rest if share(variant, best) < 1 + _TIE]:
        remarks.append(f"Within {_TIE:.0%} of it: {', '.join(close)}.")
    return Headline("Fastest" if metric == "time" else "Leanest", best, shown, " ".join(remarks))


def latency(cases: Cases, styles: Styles) -> Chart:
    views = (_latency(title, own, styles) for title, own in families(cases, OF_AN_OPERATOR).items())
    caption = "The median time of a call, and the speed-up over the reference at the same shape."
    return chart("latency", "Latency against size", caption, views)


def _size(entries: Cases) -> tuple[str, Callable[[CaseResults], int]]:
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
    shape = entry.settings.get("op.inputs") or entry.settings.get("shape")
    return [joined(entry.case.workload, shape, entry.case.variant), duration(entry.time) + gain]


def _latency(title: str, entries: Cases, styles: Styles) -> View:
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


def _one_shape(title: str, entries: Cases, scale: float, what: str, styles: Styles) -> View:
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


def roofline(cases: Cases, styles: Styles) -> Chart:
    rated = [case for case in cases if case.summary.tflops_per_s and case.summary.gb_per_s]
    peaks = grouped(rated, lambda e: (e.device, e.summary.peak_tflops, e.summary.peak_gb_per_s))
    caption = (
        "FLOPs and bytes are those that the operator needs, whatever a variant really moves. "
        "Under the slope memory is the limit, and under the flat part arithmetic."
    )
    views = (_roofline(*key, own, styles) for key, own in peaks.items())
    return chart("roofline", "Roofline", caption, views)


def _roofline(
    device: str, tflops: float | None, gb_per_s: float | None, entries: Cases, styles: Styles
) -> View:
    def intensity(entry: CaseResults) -> float:
        return entry.summary.value("tflops_per_s") * 1e3 / entry.summary.value("gb_per_s")

    traces = []
    for variant, own in grouped(entries, lambda entry: str(entry.case.variant)).items():
        x, y = list(map(intensity, own)), [entry.summary.value("tflops_per_s") for entry in own]
        hover = (
            [*_about(e), f"{number(rate)} TFLOP/s, {number(e.summary.gb_per_s)} GB/s"]
            for e, rate in zip(own, y, strict=True)
        )
        traces.append(points(x, y, hover, mode="markers", opacity=0.8, **styles.of(variant)))
    layout = {"xaxis": log_axis("Arithmetic intensity, FLOP/byte"), "yaxis": log_axis("TFLOP/s")}
    if not (tflops and gb_per_s):
        return View(device, traces, layout, "No roof is known. Give peak_tflops and peak_gb_per_s.")
    ridge, seen = tflops * 1e3 / gb_per_s, list(map(intensity, entries))
    x = [min(*seen, ridge) / 2, ridge, max(*seen, ridge) * 2]
    roof = f"{tflops:g} TFLOP/s, {gb_per_s:g} GB/s"
    line = {"color": "#222", "width": 1.5}
    y = [min(tflops, at * gb_per_s / 1e3) for at in x]
    traces.append(points(x, y, [[roof]] * 3, mode="lines", line=line, name=f"peak: {roof}"))
    return View(f"{device}, {roof}", traces, layout)
