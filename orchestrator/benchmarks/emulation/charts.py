"""Charts of emulations. What is forecast is hatched, or labelled so."""

import itertools
from collections.abc import Iterator, Sequence

from ...display import charts
from ...display.charts import Chart, Trace, View, axis, chart
from ...display.text import duration, joined
from ..cases import CaseResults, Cases
from ..model.charts import TIME_PARTS, in_rows, stacked, time_bars, time_chart, time_marks
from ..ranking import ReportCases
from .ranking import EXPOSED, lost_ms
from .replay import BUBBLE, CONTENTION, JITTER

_LOST = {
    EXPOSED: (EXPOSED, charts.COLOURS[5]), BUBBLE: (BUBBLE, charts.GREY),
    CONTENTION: ("slowdown beside collectives", charts.COLOURS[3]),
    JITTER: ("wait for the slowest GPU", charts.COLOURS[7]),
}  # fmt: skip
# For each symbol of a stored timeline.
_ACTIVITIES = {
    "F": ("forward", charts.COLOURS[0]), "B": ("backward", charts.COLOURS[1]),
    "O": ("optimizer", charts.COLOURS[2]), "o": ("other", charts.COLOURS[4]),
    "-": _LOST[EXPOSED], ".": _LOST[BUBBLE],
}  # fmt: skip
_MOST_STAGES = 32


def emulated_time(cases: Cases) -> Chart:
    return time_chart(_emulated_time(*own) for own in in_rows(cases))


def _emulated_time(title: str, cases: Cases, names: Sequence[str]) -> View:
    traces, lost = list(time_bars(cases, TIME_PARTS)), [lost_ms(case.summary) for case in cases]
    # A CUDA graph has no parts that could be timed.
    whole = [None if any(map(c.summary.value, TIME_PARTS.values())) else c.time for c in cases]
    if any(whole):
        traces.append(
            charts.bars("compute, undivided", whole, map(duration, whole), charts.COLOURS[4])
        )
    for cause, (name, colour) in _LOST.items():
        if any(values := [own[cause] for own in lost]):
            trace = charts.bars(f"FORECAST {name}", values, map(duration, values), colour)
            traces.append(charts.hatched(trace))
    traces = [trace | {"width": 0.5, "offset": -0.3} for trace in traces]
    sent = [case.summary.forecast_communication_ms for case in cases]
    if any(sent):
        name, colour = "FORECAST communication in all", _LOST[EXPOSED][1]
        below = {"base": 0, "width": 0.14, "offset": 0.24}
        traces.append(charts.bars(name, sent, map(duration, sent), colour, **below))
    steps = [case.summary.forecast_step_ms for case in cases]
    traces += time_marks("FORECAST step", steps)
    for end, overlap, symbol in (
        ("low", "full", "triangle-right"),
        ("high", "no", "triangle-left"),
    ):
        ends = (case.summary.value(f"forecast_step_ms_{end}") for case in cases)
        alone = [None if step else ms for step, ms in zip(steps, ends, strict=True)]
        traces += time_marks(f"FORECAST step with {overlap} overlap", alone, symbol)
    forecast = any(case.summary.forecast_step_ms_low for case in cases)
    caption = joined(
        "Forward, backward and the optimizer are measured without communication.",
        "The rest is a forecast." if forecast else "There is no forecast.",
        any(steps) and "Its step leaves out the emulator's own cost, so the bars can pass it.",
    )
    return stacked(title, names, traces, "ms", caption)


def timeline(cases: Cases, page: ReportCases) -> Chart:
    caption = (
        "Not measured: the emulated step, replayed on the network. Each slice of the step shows "
        "what takes most of it."
    )
    views = (_timeline(page.full(case), case) for case in cases if case.summary.forecast_timeline)
    return chart("timeline", "FORECAST timeline", caption, views)


def _timeline(title: str, case: CaseResults) -> View:
    # The strips and their length must come from the same launch.
    summary = case.first.summary
    strips = list((summary.forecast_timeline or {}).items())
    shown = strips[:_MOST_STAGES]
    names = [f"stage {stage}" if strips[1:] else "each rank" for stage, _ in shown]
    traces = list(_spans([strip for _, strip in shown], summary.forecast_step_ms or 0.0))
    layout = {
        "barmode": "overlay",
        "height": charts.rows_height(len(names), 30),
        "xaxis": axis("FORECAST ms into the step", range=[0, summary.forecast_step_ms]),
        "yaxis": charts.rows_axis(names) | {"rows": False},
    }
    caption = joined(
        len(case.good) > 1 and "Of the first launch.",
        len(strips) > len(shown) and f"These are the first {len(shown)} of {len(strips)} stages.",
    )
    return View(title, traces, layout, caption)


def _spans(strips: Sequence[str], step_ms: float) -> Iterator[Trace]:
    found: dict[str, list[tuple[int, float, float]]] = {symbol: [] for symbol in _ACTIVITIES}
    for row, strip in enumerate(strips):
        start_ms = 0.0
        for symbol, run in itertools.groupby(strip):
            length_ms = len(list(run)) * step_ms / len(strip)
            found.get(symbol, found["o"]).append((row, start_ms, length_ms))
            start_ms += length_ms
    for symbol, spans in found.items():
        if spans:
            (name, colour), (rows, starts, lengths) = _ACTIVITIES[symbol], zip(*spans, strict=True)
            texts = (f"about {duration(ms)}" for ms in lengths)
            yield charts.bars(name, lengths, texts, colour, y=list(rows), base=list(starts))
