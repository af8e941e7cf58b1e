"""The report: one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from .. import __version__
from ..analysis.entries import Entry
from ..analysis.plaintext import printable
from ..analysis.units import plural
from ..records.files import to_plain
from . import findings, modelcharts, sizecharts, stepcharts
from .charts import Chart, Styles
from .columns import Cell, filled
from .shown import Shown

# More than these are folded away, and past the second left to the table.
OPEN_FINDINGS, MOST_FINDINGS = 6, 200


def render_page(runs: Sequence[Sequence[Entry]]) -> str:
    shown = Shown(sorted(runs, key=_began))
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
        contests=findings.contests(shown),
        failures=findings.failures(shown),
        warnings=findings.warnings(shown),
        caveats=list(findings.caveats(shown)),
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


def _charts(shown: Shown) -> list[Chart]:
    styles = Styles()
    charts = (
        modelcharts.trade_off(shown, Styles()),
        modelcharts.scaling(shown, Styles()),
        stepcharts.heat_maps(shown),
        modelcharts.time_breakdown(shown),
        modelcharts.memory_breakdown(shown),
        sizecharts.latency(shown, styles),
        sizecharts.roofline(shown, styles),
        sizecharts.bus_bandwidth(shown, Styles()),
        stepcharts.graph_ranking(shown, styles),
        stepcharts.trend(shown, Styles()),
    )
    return [chart for chart in charts if chart.views]


def _table(shown: Shown) -> dict[str, Any]:
    """Rows are lists, and refer to `remarks` by number, since there may be very many."""
    columns, numbers = filled(shown.entries), dict[str, int]()
    rows = [
        [
            printable(shown.label[entry]),
            printable(shown.run_name[entry.run]),
            entry.kind,
            entry.whole["status"],
            entry.marks,
            [_brief(cells[index]) for _, cells in columns],
            entry.command and printable(entry.command),
            entry.id,
            *(numbers.setdefault(printable(text), len(numbers)) for text in _remarks(entry)),
        ]
        for index, entry in enumerate(shown.entries)
    ]
    titles = [{"title": column.title, "help": column.help} for column, _ in columns]
    return {
        "columns": titles,
        "rows": rows,
        "remarks": list(numbers),
        "several": len(shown.runs) > 1,
    }


def _brief(cell: Cell) -> Any:
    return (float(f"{cell[0]:.7g}"), cell[1]) if cell else 0


def _remarks(entry: Entry) -> list[str]:
    nodes = entry.environment["topology"].get("nodes", 1)
    ranks = plural(entry.case["world_size"], "rank") + f" on {nodes} nodes" * (nodes > 1)
    said = filter(None, [entry.whole["reason"], *entry.whole["warnings"]])
    return [*said, f"{ranks}, {entry.device}."]


def _began(run: Sequence[Entry]) -> str:
    return min(record["started_at"] for entry in run for record in entry.records)


def _about(shown: Shown) -> str:
    devices = ", ".join(dict.fromkeys(entry.device for entry in shown.entries))
    return f"{plural(len(shown.entries), 'case')} on {devices}: {findings.tally(shown)}."


def _run(run: Sequence[Entry]) -> dict[str, str]:
    def all_of(values: Any) -> str:
        return ", ".join(map(str, dict.fromkeys(filter(None, values)))) or "-"

    places = list({id(entry.environment): entry.environment for entry in run}.values())
    commits = (
        own["git_commit"][:10] + " with changes" * bool(own["git_dirty"])
        for own in places
        if own["git_commit"]
    )
    return {
        "Run": run[0].run,
        "Began, UTC": _began(run)[:16].replace("T", " "),
        "Device": all_of(entry.device for entry in run),
        "torch": all_of(own["versions"].get("torch") for own in places),
        "Driver": all_of(own["driver"] for own in places),
        "Git commit": all_of(commits),
    }


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _packed(script: str) -> str:
    """Under half the size, and quicker for the browser than as text."""
    return base64.b64encode(gzip.compress(script.encode(), compresslevel=4, mtime=0)).decode()


def _hash(script: str) -> str:
    """The page's policy lets only this script run, and the library that it starts."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
