"""The report: one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from .. import __version__
from ..benchmarks.base import BenchmarkKind
from ..benchmarks.cases import CaseResults, Cases
from ..benchmarks.columns import Cell, headline_columns, metric_columns
from ..benchmarks.ranking import Ranking, ReportCases
from ..benchmarks.registry import KINDS
from ..compare.environments import commit_of
from ..display.charts import Chart, Styles
from ..display.text import joined, plural, printable
from ..results.files import to_plain
from ..results.stats import grouped
from . import findings
from .burn_in import burn_in, undrawn
from .trend import trend

# More than these are folded away, and past the second left to the table.
OPEN_FINDINGS, MOST_FINDINGS = 6, 200


def render_page(runs: Sequence[Cases], empty: Sequence[str] = ()) -> str:
    """`empty` names the runs that were asked for, and have no results."""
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
        about=_about(shown, empty),
        runs=list(map(_run, shown.runs)),
        gaps=list(findings.gaps(shown, empty)),
        rankings=findings.arranged(_rankings(shown), shown),
        failures=findings.failures(shown),
        warnings=findings.warnings(shown),
        caveats=[*findings.caveats(shown), *undrawn(shown)],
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


def _rankings(shown: ReportCases) -> Iterator[Ranking]:
    """A kind names the device only if its own cases have several."""
    for kind, cases in _by_kind(shown):
        unnamed = shown.devices[1:] and len({case.device for case in cases}) == 1
        for own in kind.rankings(cases):
            yield replace(own, title=f"{own.title} on {cases[0].device}") if unnamed else own


def _charts(shown: ReportCases) -> list[Chart]:
    """Kinds that draw the same chart share it."""
    drawn = [own for kind, cases in _by_kind(shown) for own in kind.charts(cases, shown)]
    by_id = grouped([*drawn, burn_in(shown), trend(shown, Styles())], lambda own: own.id).values()
    merged = (replace(same[0], views=[v for own in same for v in own.views]) for same in by_id)
    return [own for own in merged if own.views]


def _by_kind(shown: ReportCases) -> list[tuple[BenchmarkKind[Any], list[CaseResults]]]:
    timed = grouped((case for case in shown.latest if case.time), lambda case: case.kind)
    return [(kind, timed[kind]) for kind in KINDS.values() if kind in timed]


def _table(shown: ReportCases) -> dict[str, Any]:
    """Rows are lists, and refer to `texts` by number, since there may be very many."""
    columns = [*headline_columns(shown.entries), *metric_columns(shown.entries)]
    numbers: dict[str, int] = {}

    def numbered(texts: Iterable[str]) -> list[int]:
        return [numbers.setdefault(text, len(numbers)) for text in texts]

    rows = [
        [
            printable(shown.label[entry]),
            *numbered([shown.run_name[entry.run], entry.device, entry.status_text]),
            *numbered([entry.kind.name, entry.status]),
            [*entry.marks, *(["warning"] if entry.good and entry.warnings else [])],
            [_brief(column.cells[index]) for column in columns],
            # The variants of an operator share theirs.
            numbered(map(printable, filter(None, [entry.command_from_anywhere]))),
            entry.id,
            numbered(_facts(entry)),
            numbered(_remarks(entry)),
            numbered(filter(None, (findings.failure_details(entry, r) for r in entry.failed[:1]))),
        ]
        for index, entry in enumerate(shown.entries)
    ]
    return {
        "columns": [{"title": column.title, "help": column.help} for column in columns],
        "rows": rows,
        "texts": list(map(printable, numbers)),
        "severalRuns": len(shown.runs) > 1,
        "severalDevices": len(shown.devices) > 1,
    }


def _facts(entry: CaseResults) -> Iterator[str]:
    """What the filter finds by key=value."""
    settings = {"workload": entry.case.workload} | entry.shown | entry.changed
    return map("=".join, settings.items())


def _brief(cell: Cell) -> Any:
    return (float(f"{cell[0]:.7g}"), cell[1]) if cell else 0


def _remarks(entry: CaseResults) -> list[str]:
    nodes = entry.first.nodes
    ranks = joined(plural(entry.case.world_size, "rank"), nodes > 1 and f"on {nodes} nodes")
    no_energy = entry.summary.no_energy and f"No energy reading: {entry.summary.no_energy}."
    told = filter(None, [entry.first.reason, *entry.warnings, no_energy])
    return [*told, f"{ranks}, {entry.device}."]


def _began(run: Cases) -> str:
    return min(record.started_at for entry in run for record in entry.records)


def _about(shown: ReportCases, empty: Sequence[str]) -> str:
    cases, devices = plural(len(shown.entries), "case"), ", ".join(shown.devices)
    incomplete = (empty or any(run[0].unfinished for run in shown.runs)) and "INCOMPLETE."
    return joined(f"{cases} on {devices}: {findings.tally(shown)}.", incomplete)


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
