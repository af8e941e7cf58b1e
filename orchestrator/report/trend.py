"""The chart of each case's time from run to run."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..benchmarks.cases import CaseResults, Cases
from ..benchmarks.ranking import ReportCases, error_bars_of
from ..display import charts
from ..display.charts import Chart, Styles, View, axis, chart, points
from ..display.text import duration
from ..results.stats import grouped

_MOST_LINES = 10


def trend(shown: ReportCases, styles: Styles) -> Chart:
    caption = (
        "Each case's time over that in the first run that has it, with the oldest run on the left. "
        "Bars are 95% intervals of that run's own time. compare gives verdicts."
    )
    return chart("trend", "Trend", caption, _trends(shown, styles))


def _trends(shown: ReportCases, styles: Styles) -> Iterator[View]:
    place = {entry: at for at, run in enumerate(shown.runs) for entry in run}
    timed = (entry for entry in shown.entries if entry.time)
    series = {own[-1]: own for own in grouped(timed, lambda e: e.id).values() if len(own) > 1}
    names = [charts.literal(shown.run_name[run[0].run], 24) for run in shown.runs]
    layout: dict[str, dict[str, Any]] = {
        "xaxis": {"tickvals": list(range(len(names))), "ticktext": names, "zeroline": False},
        "yaxis": axis("Time over the first run's", tickformat=".2f", rangemode="nonnegative")
        | charts.around(1),
    }
    for (_, workload), family in grouped(series, lambda e: (e.kind.name, e.case.workload)).items():
        # The largest changes come first.
        family.sort(key=lambda e: -abs(math.log(e.time / series[e][0].time)))
        for more, lasts in charts.batches(family, _MOST_LINES):
            traces = [_trend(shown, series[last], place, styles) for last in lasts]
            moved = any(len({entry.device for entry in series[last]}) > 1 for last in lasts)
            caption = "The device differs between runs." if moved else ""
            runs = [at for trace in traces for at in trace["x"]]
            span = {"xaxis": layout["xaxis"] | {"range": [min(runs) - 0.5, max(runs) + 0.5]}}
            yield View(workload + more, traces, layout | span, caption)


def _trend(
    shown: ReportCases, entries: Cases, place: Mapping[CaseResults, int], styles: Styles
) -> charts.Trace:
    factors = [entry.time / entries[0].time for entry in entries]
    hover = (
        [
            shown.full(entry),
            f"{duration(entry.time)} in {entry.run}",
            f"torch {entry.first.environment['versions'].get('torch')} on {entry.device}",
        ]
        for entry in entries
    )
    x, style = [place[entry] for entry in entries], styles.of(shown.full(entries[-1]))
    return points(x, factors, hover, **style, **error_bars_of(entries, factors))
