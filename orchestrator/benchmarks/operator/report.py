"""Operators in the HTML report: the best variants, latency against size, and the roofline."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

from ...display import charts
from ...display.charts import Chart, Styles, Trace, View, axis, chart, log_axis, points
from ...display.text import abridged, duration, joined, number, span
from ...results.metrics import BYTES, FACTOR, MEMORY, TIME, Gate
from ...results.stats import geometric_mean, grouped
from ..cases import CaseResults, Cases
from ..changes import Pair, judge_all
from ..labels import labels
from ..ranking import Headline, Ranking, contenders, error_bars_of, families, undecided
from .plan import timer_of

OF_AN_OPERATOR = ("shape", "op.inputs", "variant")
_MOST_NAMED, _MOST_OPERATORS = 5, 4
_SYMBOLS = (*charts.SYMBOLS, *(f"{symbol}-open" for symbol in charts.SYMBOLS))
# The cases of one shape, by variant.
Variants = Mapping[str, CaseResults]


def rank_variants(cases: Cases) -> Iterator[Ranking]:
    """A variant without a speed-up does other work than the reference, and is not ranked."""
    for title, family in families(cases, OF_AN_OPERATOR).items():
        ranked, caveats = contenders([case for case in family if case.summary.speedup] or family)
        sizes = grouped(ranked, lambda c: (c.settings.get("shape"), c.settings.get("op.inputs")))
        headlines = []
        for gate in (TIME, MEMORY):
            shapes = (
                {str(c.case.variant): c for c in own if _cost(c, gate) is not None}
                for own in sizes.values()
            )
            if measured := list(filter(None, shapes)):
                headlines.append(_best_variant(gate, measured, ranked[0].summary.reference))
        if headlines:
            yield Ranking(title, headlines, ranked, caveats)


def _cost(case: CaseResults, gate: Gate) -> Any:
    """None also for extra memory below zero, which `compare` has no verdict on."""
    known = len(case.with_a_value.get(gate.name, ())) == len(case.good)
    return case.summary.value(case.metric(gate.name)) if known else None


def _share(gate: Gate, both: Sequence[tuple[float, float]]) -> float:
    """By the geometric mean of times, or the sum of memory, which can be zero."""
    if gate == TIME:
        return geometric_mean([a / b for a, b in both] or [1.0])
    return (sum(a for a, _ in both) + 1) / (sum(b for _, b in both) + 1)


def _tied(gate: Gate, shapes: Sequence[Variants], best: str, rest: Sequence[str]) -> list[str]:
    """A shape at which `compare` gives no verdict counts as equal."""
    pairs = [Pair(own[best], own[v]) for own in shapes for v in rest if best in own and v in own]
    decided: dict[str, list[tuple[float, float]]] = {variant: [] for variant in rest}
    for (base, new), verdicts in zip(pairs, judge_all(pairs), strict=True):
        other = new if verdicts[gate.name].worse or verdicts[gate.name].better else base
        decided[str(new.case.variant)].append((_cost(other, gate), _cost(base, gate)))
    return [variant for variant in rest if _share(gate, decided[variant]) <= 1 + gate.threshold]


def _best_variant(gate: Gate, shapes: Sequence[Variants], reference: str | None) -> Headline:
    def share(one: str, other: str) -> float:
        both = (own for own in shapes if one in own and other in own)
        return _share(gate, [(_cost(own[one], gate), _cost(own[other], gate)) for own in both])

    counts = Counter(variant for own in shapes for variant in own)
    # One that fails at some shapes cannot be the best of all.
    whole = [variant for variant, count in counts.items() if count == max(counts.values())]
    best, *rest = sorted(whole, key=lambda variant: share(variant, whole[0]))
    level = [best, *_tied(gate, shapes, best, rest)]
    cases = [own[variant] for own in shapes for variant in level if variant in own]
    values = (_cost(case, gate) for case in cases)
    shown = span(values, duration if gate == TIME else lambda size: f"+{BYTES.text(size)}")
    partial = [variant for variant in counts if variant not in whole]
    unranked = partial and f"Not ranked, for lack of some shapes: {', '.join(partial)}."
    if not rest:
        return Headline(gate.name.capitalize(), best, shown, unranked or "The only variant.", cases)
    remarks = []
    if reference is not None and reference in rest and (gate == TIME or reference not in level):
        remarks.append(f"{shown}.")
        shown = _over_the_reference(gate, [share(own, reference) for own in level], reference)
    if len(shapes) > 1:
        wins = sum(
            best in own and _cost(own[best], gate) == min(_cost(c, gate) for c in own.values())
            for own in shapes
        )
        how = f"By the {'geometric mean' if gate == TIME else 'sum'} over {len(shapes):,} shapes"
        remarks.append(f"{how}." if level[1:] else f"{how}, and the best at {wins:,} of them.")
    if level[1:]:
        lone = gate == TIME and any(len(case.good) == 1 for case in cases)
        remarks.append(undecided(len(level), lone))
    title = "Fastest" if gate == TIME else "Leanest"
    remark = joined(*remarks, unranked)
    return Headline(title, ", ".join(level), shown, remark, cases, tied=len(level) > 1)


def _over_the_reference(gate: Gate, shares: Sequence[float], reference: str) -> str:
    if gate == TIME:
        gains = span((1 / share for share in shares), FACTOR.text)
        return f"{gains} {reference}"
    parts = span(shares, lambda share: "<1%" if share < 0.005 else f"{share:.0%}")
    return f"{parts} of {reference}'s"


def latency(cases: Cases, styles: Styles) -> Chart:
    views = (_latency(title, own, styles) for title, own in families(cases, OF_AN_OPERATOR).items())
    caption = "The median time of a call, and the speed-up over the reference at the same shape."
    return chart("latency", "Latency against size", caption, views)


def _size(entries: Cases) -> tuple[str, Callable[[CaseResults], int]]:
    """The one side of the shape that varies, or else the product of all."""
    shapes = [entry.case.shape or () for entry in entries]
    if len(set(map(len, shapes))) == 1:
        varying = [at for at, side in enumerate(zip(*shapes, strict=True)) if len(set(side)) > 1]
        if len(varying) == 1 < len(shapes[0]):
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
        line = points(x, times, hover, **style)
        traces.append(line | error_bars_of(own, times))
        traces.append(line | {"y": gains, "showlegend": False, **charts.SECOND})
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
        "textangle": 0,
        "hoverinfo": "skip",
        "showlegend": False,
    }
    layout = {"height": charts.rows_height(len(names)), "xaxis": axis(what)}
    caption = f"At one shape, {entries[0].settings.get('shape', 'its own')}."
    return View(title, [trace], layout | {"yaxis": charts.rows_axis(names)}, caption)


def roofline(cases: Cases) -> Chart:
    rated = [case for case in cases if case.summary.tflops_per_s and case.summary.gb_per_s]
    caption = (
        "FLOPs and bytes are those that the operator needs, whatever a variant really moves. "
        "Under the slope memory is the limit, and under the flat part arithmetic."
    )
    if left_out := [c for c in cases if not (c.summary.tflops_per_s and c.summary.gb_per_s)]:
        names = list(dict.fromkeys(labels(left_out, OF_AN_OPERATOR)))
        caption += f" Left out, for lack of FLOPs or bytes: {abridged(names, _MOST_NAMED, '; ')}."
    return chart("roofline", "Roofline", caption, _rooflines(rated))


def _rooflines(cases: Cases) -> Iterator[View]:
    """Operators share a view if they share a roof."""
    name = dict(zip(cases, labels(cases, OF_AN_OPERATOR), strict=True))
    peaks = grouped(cases, lambda e: (e.device, e.summary.peak_tflops, e.summary.peak_gb_per_s))
    for roof, under in peaks.items():
        operators = list(grouped(under, name.__getitem__).items())
        for _, own in charts.batches(operators, _MOST_OPERATORS):
            yield _roofline(*roof, dict(own))


def _roofline(
    device: str, tflops: float | None, gb_per_s: float | None, operators: Mapping[str, Cases]
) -> View:
    """Among several, an operator and dtype has a colour, and a variant a symbol."""

    def intensity(entry: CaseResults) -> float:
        return entry.summary.value("tflops_per_s") * 1e3 / entry.summary.value("gb_per_s")

    entries, traces = [entry for own in operators.values() for entry in own], []
    styles = Styles()
    symbols = dict(zip(dict.fromkeys(e.case.variant for e in entries), cycle(_SYMBOLS)))
    for (name, family), colour in zip(operators.items(), charts.COLOURS, strict=False):
        for variant, own in grouped(family, lambda entry: entry.case.variant).items():
            x, y = list(map(intensity, own)), [e.summary.value("tflops_per_s") for e in own]
            hover = (
                [name, *_about(e), f"{number(rate)} TFLOP/s, {number(e.summary.gb_per_s)} GB/s"]
                for e, rate in zip(own, y, strict=True)
            )
            style = styles.of(joined(name, variant), 9)
            if len(operators) > 1:
                style["marker"] |= {"color": colour, "symbol": symbols[variant]}
            traces.append(points(x, y, hover, mode="markers", opacity=0.8, **style))
    title = f"{'; '.join(operators)}, on {device}"
    layout = {"xaxis": log_axis("Arithmetic intensity, FLOP/byte"), "yaxis": log_axis("TFLOP/s")}
    if not (tflops and gb_per_s):
        return View(title, traces, layout, "No roof is known. Give peak_tflops and peak_gb_per_s.")
    ridge, seen = tflops * 1e3 / gb_per_s, list(map(intensity, entries))
    x = [min(*seen, ridge) / 2, ridge, max(*seen, ridge) * 2]
    roof = f"{tflops:g} TFLOP/s, {gb_per_s:g} GB/s"
    line = {"color": charts.INK, "width": 1.5}
    y = [min(tflops, at * gb_per_s / 1e3) for at in x]
    traces.append(points(x, y, [[roof]] * 3, mode="lines", line=line, name=f"peak: {roof}"))
    return View(title, traces, layout)
