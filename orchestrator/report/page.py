"""The report: one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from .. import __version__
from ..benchmarks.base import BenchmarkKind
from ..benchmarks.cases import CaseResults, Cases, Mark
from ..benchmarks.columns import Cell, headline_columns, metric_columns
from ..benchmarks.ranking import ReportCases
from ..benchmarks.registry import KINDS
from ..compare.environments import commit_of
from ..display.charts import Chart, Styles
from ..display.text import abridged, joined, plural, printable
from ..results.files import to_plain
from ..results.records import FAILURES
from ..results.stats import grouped
from .trend import trend

# More than these are folded away, and past the second left to the table.
OPEN_FINDINGS, MOST_FINDINGS = 6, 200


def render_page(runs: Sequence[Cases]) -> str:
    shown = ReportCases(sorted(runs, key=_began))
    charts = _charts(shown)
    script = _asset("page.js")
    data = to_plain({"table": _table(shown), "views": {chart.id: chart.views for chart in charts}})
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = printable
    return environment.from_string(_asset("page.html")).render(
        title=runs[0][0].run if len(runs) == 1 else f"{len(runs)} runs",
        about=_about(shown),
        runs=list(map(_run, shown.runs)),
        rankings=[own for kind, cases in _by_kind(shown) for own in kind.rankings(cases)],
        failures=failures(shown),
        warnings=warnings(shown),
        caveats=list(caveats(shown)),
        charts=charts,
        opened=OPEN_FINDINGS,
        most=MOST_FINDINGS,
        version=__version__,
        style=_asset("page.css"),
        # With no < left, nothing in the data can end its element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        hash=_hash(script),
        plotly=_packed(get_plotlyjs() if charts else ""),
    )


def _charts(shown: ReportCases) -> list[Chart]:
    """Kinds that draw the same chart share it."""
    drawn = [own for kind, cases in _by_kind(shown) for own in kind.charts(cases, shown)]
    by_id = grouped([*drawn, trend(shown, Styles())], lambda own: own.id).values()
    merged = (replace(same[0], views=[v for own in same for v in own.views]) for same in by_id)
    return [own for own in merged if own.views]


def _by_kind(shown: ReportCases) -> list[tuple[BenchmarkKind[Any], list[CaseResults]]]:
    timed = grouped((case for case in shown.latest if case.time), lambda case: case.kind)
    return [(kind, timed[kind]) for kind in KINDS.values() if kind in timed]


def _table(shown: ReportCases) -> dict[str, Any]:
    """Rows are lists, and refer to `remarks` by number, since there may be very many."""
    columns = [*headline_columns(shown.entries), *metric_columns(shown.entries)]
    numbers: dict[str, int] = {}
    rows = [
        [
            printable(shown.label[entry]),
            printable(shown.run_name[entry.run]),
            entry.kind.name,
            entry.first.status,
            entry.marks,
            [_brief(column.cells[index]) for column in columns],
            entry.command and printable(entry.command),
            entry.id,
            *(numbers.setdefault(printable(text), len(numbers)) for text in _remarks(entry)),
        ]
        for index, entry in enumerate(shown.entries)
    ]
    titles = [{"title": column.title, "help": column.help} for column in columns]
    return {"columns": titles, "rows": rows, "remarks": [*numbers], "several": len(shown.runs) > 1}


def _brief(cell: Cell) -> Any:
    return (float(f"{cell[0]:.7g}"), cell[1]) if cell else 0


def _remarks(entry: CaseResults) -> list[str]:
    nodes = entry.first.nodes
    ranks = joined(plural(entry.case.world_size, "rank"), nodes > 1 and f"on {nodes} nodes")
    return [*filter(None, [entry.first.reason, *entry.warnings]), f"{ranks}, {entry.device}."]


def _began(run: Cases) -> str:
    return min(record.started_at for entry in run for record in entry.records)


def _about(shown: ReportCases) -> str:
    devices = ", ".join(dict.fromkeys(entry.device for entry in shown.entries))
    return f"{plural(len(shown.entries), 'case')} on {devices}: {tally(shown)}."


def _run(run: Cases) -> dict[str, str]:
    def all_of(values: Any) -> str:
        return ", ".join(map(str, dict.fromkeys(filter(None, values)))) or "-"

    places = list({id(case.first.environment): case.first.environment for case in run}.values())

    return {
        "Run": run[0].run,
        "Began, UTC": _began(run)[:16].replace("T", " "),
        "Device": all_of(entry.device for entry in run),
        "torch": all_of(own["versions"].get("torch") for own in places),
        "Driver": all_of(own["driver"] for own in places),
        "Git commit": all_of(map(commit_of, places)),
    }


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _packed(script: str) -> str:
    """Under half the size, and quicker for the browser than as text."""
    return base64.b64encode(gzip.compress(script.encode(), compresslevel=4, mtime=0)).decode()


def _hash(script: str) -> str:
    """The page's policy lets only this script run, and the library that it starts."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


_MOST_NAMED = 3
_MEANINGS = {
    Mark.EMULATED: "one device emulated the job. Its step is a forecast, and not measured.",
    Mark.SHARED_GPU: "ranks shared one GPU, so these times say nothing about scaling.",
    Mark.OVER_THE_LIMIT: "a search's trial that needs more memory than it may, and is not ranked.",
    Mark.NOT_TIMED: "Triton's interpreter ran the kernels.",
}


@dataclass(frozen=True)
class Trouble:
    text: str
    cases: str


def failures(shown: ReportCases) -> list[Trouble]:
    found = [(f"{r.status}: {r.reason}", e) for e in shown.entries for r in e.failed]
    return _troubles(shown, found)


def warnings(shown: ReportCases) -> list[Trouble]:
    good = [entry for entry in shown.entries if entry.good]
    found = [(text, entry) for entry in good for text in entry.warnings]
    return _troubles(shown, found)


def caveats(shown: ReportCases) -> Iterator[str]:
    timed = [case for case in shown.entries if case.time]
    if lone := sum(len(case.good) == 1 for case in timed):
        who = "Every case comes" if lone == len(timed) else plural(lone, "case comes", "cases come")
        yield f"{who} from one launch, and another may differ. replicates=5 gives intervals."
    marks = {mark for case in shown.entries for mark in case.marks}
    yield from (f"{mark}: {meaning}" for mark, meaning in _MEANINGS.items() if mark in marks)
    if len(shown.latest) < len(shown.entries):
        yield "Where several runs have a case on one device, findings and charts use the latest."


def tally(shown: ReportCases) -> str:
    counts = Counter[str](entry.first.status for entry in shown.entries)
    order = ("ok", *FAILURES, "skipped")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def _troubles(shown: ReportCases, found: Sequence[tuple[str, CaseResults]]) -> list[Trouble]:
    def name(case: CaseResults) -> str:
        return joined(shown.label[case], len(shown.runs) > 1 and f"in {shown.run_name[case.run]}")

    by_text = grouped(found, lambda item: item[0]).items()
    named = [(text, list(dict.fromkeys(name(case) for _, case in own))) for text, own in by_text]
    named.sort(key=lambda item: -len(item[1]))
    return [Trouble(text, abridged(names, _MOST_NAMED, "; ")) for text, names in named]
