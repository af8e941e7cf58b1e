"""The chart of a burn-in's windows, which lie in files beside the results."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..benchmarks.cases import CaseResults
from ..benchmarks.ranking import ReportCases
from ..display import charts
from ..display.charts import Chart, Styles, Trace, View, axis, chart, points
from ..display.text import duration, joined, plural
from ..results import folder
from ..results.burn_in import BurnInWindow, RankWindow
from ..results.files import from_json
from ..results.records import Result

_MOST_POINTS = 160


def burn_in(shown: ReportCases) -> Chart:
    caption = "Each window's median step and its longest, on the slowest rank."
    return chart("burn-in", "Burn-in", caption, _views(shown))


def undrawn(shown: ReportCases) -> Iterator[str]:
    burnt = (case for case in shown.latest if case.summary.burn_in_windows)
    if count := sum(not _file(case, case.first).exists() for case in burnt):
        where = f"{folder.BURN_IN}/ in the run's folder"
        yield f"{plural(count, 'burn-in is', 'burn-ins are')} not drawn, for lack of {where}."


def _file(case: CaseResults, record: Result) -> Path:
    return case.folder / folder.BURN_IN / f"{folder.stem_of(record.case)}.{record.replicate}.jsonl"


def _windows(case: CaseResults, record: Result) -> list[BurnInWindow]:
    """Those of the launch's last try, as far as they were written whole."""
    windows: list[BurnInWindow] = []
    try:
        lines = _file(case, record).read_bytes().splitlines()
    except OSError:
        return windows
    for line in lines:
        try:
            window = from_json(line, BurnInWindow)
        except ValueError:
            continue
        if window.start_s == 0:
            windows.clear()
        if window.ranks:
            windows.append(window)
    return windows


def _views(shown: ReportCases) -> Iterator[View]:
    """A launch that failed is drawn too, since its windows show what led up to that."""
    for case in (case for case in shown.latest if case.case.duration_s):
        for record in case.records:
            if windows := _windows(case, record):
                launch = len(case.records) > 1 and f"replicate {record.replicate}"
                yield _view(joined(shown.full(case), launch, by=", "), record, windows)


def _health(ranks: Sequence[RankWindow]) -> str:
    clock_mhz = min(rank.min_sm_clock_mhz or 0 for rank in ranks)
    hottest_c = max(rank.temperature_c or 0 for rank in ranks)
    power_w = max(rank.power_w or 0 for rank in ranks)
    worst = (hottest_c and f"up to {hottest_c} C", power_w and f"up to {power_w:.0f} W a GPU")
    return joined(f"{clock_mhz} MHz", *worst, by=", ")


def _view(title: str, record: Result, windows: Sequence[BurnInWindow]) -> View:
    size, styles = math.ceil(len(windows) / _MOST_POINTS), Styles()
    spans = [windows[at : at + size] for at in range(0, len(windows), size)]
    scale, unit = (60, "Minutes") if windows[-1].end_s > 600 else (1, "Seconds")
    x = [own[-1].end_s / scale for own in spans]

    def line(name: str, values: Sequence[float], texts: Sequence[str], **more: str) -> Trace:
        hover = (
            [f"{own[0].start_s:,.0f} to {own[-1].end_s:,.0f} s", f"{name}: {text}"]
            for own, text in zip(spans, texts, strict=True)
        )
        return points(x, values, hover, **styles.of(name, 5), **more)

    ranks = [[rank for window in own for rank in window.ranks] for own in spans]
    medians = [max(rank.median_ms for rank in own) for own in ranks]
    longest = [max(rank.longest_ms for rank in own) for own in ranks]
    traces = [
        line(name, values, list(map(duration, values)))
        for name, values in (("median step", medians), ("longest step", longest))
    ]
    elapsed = f"{unit} into the burn-in"
    layout = {"xaxis": axis(elapsed, rangemode="tozero"), "yaxis": axis("ms", rangemode="tozero")}
    if all(clocks := [min(rank.min_sm_clock_mhz or 0 for rank in own) for own in ranks]):
        traces.append(line("lowest SM clock", clocks, list(map(_health, ranks)), **charts.SECOND))
        layout["xaxis"]["domain"] = [0, 0.45]
        layout["xaxis2"] = axis(elapsed, rangemode="tozero", domain=[0.57, 1], anchor="y2")
        layout["yaxis2"] = axis("MHz", rangemode="tozero", anchor="x2")
    findings = [own.text for own in record.notices if own.code.startswith("burn_in")]
    caption = joined(
        f"{plural(len(windows), 'window')} in {windows[-1].end_s:,.0f} s.",
        size > 1 and f"A point has the worst of {size} windows.",
        *(findings or ["Nothing was found."] if record.status == "ok" else ()),
        record.status != "ok" and f"The launch ended as {record.status}.",
    )
    return View(title, traces, layout, caption)
