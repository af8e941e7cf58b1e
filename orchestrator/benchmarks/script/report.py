"""Scripts in the HTML report. Their arguments do not say what compares, so none is ranked."""

from collections.abc import Iterator, Sequence

from ...display import charts
from ...display.charts import Chart, View, chart
from ...display.text import duration
from ..cases import Cases
from ..model.charts import Rows, energy, heat_maps, stacked, time_bars, time_marks
from ..ranking import Headline, Ranking, ReportCases
from .table import PARTS
from .verdict import verdict


def verdicts(cases: Cases) -> Iterator[Ranking]:
    for label, case in zip(ReportCases([cases]).names(cases), cases, strict=True):
        finding, *rest = verdict(case.first)
        caveats = ["The verdict is that of the first launch."] if len(case.good) > 1 else []
        step = f"{duration(case.time)} per step"
        yield Ranking(
            label, [Headline("Verdict", finding, step, " ".join(rest), [case])], [case], caveats
        )


def script_charts(cases: Cases, page: ReportCases) -> list[Chart]:
    def in_rows(some: Cases) -> Iterator[Rows]:
        for more, own in charts.batches(some, charts.MOST_BARS):
            yield f"Scripts{more}", own, page.names(own)

    caption = "Input is the wait of the worst rank, and the rest is of the rank that works longest."
    views = (_parts(*own) for own in in_rows(cases))
    parts = chart("step-parts", "The parts of a script's step", caption, views)
    return [parts, heat_maps(cases, page), energy(cases, in_rows)]


def _parts(title: str, cases: Cases, names: Sequence[str]) -> View:
    traces = [*time_bars(cases, PARTS), *time_marks("whole step", [case.time for case in cases])]
    return stacked(title, names, traces, "ms")
