"""The report's ranking of a model's graphs."""

from pathlib import PurePath

from ..benchmarks.cases import Cases
from ..benchmarks.ranking import ReportCases
from ..display import charts
from ..display.charts import Chart, Styles, View, axis, chart
from ..display.text import duration, joined, plural
from ..results.graph_report import Graph, GraphReport

_MOST_GRAPHS = 30


def graph_ranking(cases: Cases, page: ReportCases) -> Chart:
    styles = Styles()
    views = (
        _graphs(page.full(case), report, styles)
        for case in cases
        for record in case.records
        if (report := record.graph_report) and report["graphs"]
    )
    caption = "Each graph's estimated share, and its wall time alone under each executor."
    return chart("graphs", "Graph ranking", caption, views)


def _graphs(title: str, report: GraphReport, styles: Styles) -> View:
    graphs = report["graphs"][:_MOST_GRAPHS]
    names, rows = list(map(_graph_name, graphs)), list(range(len(graphs)))
    shares = [graph["share"] for graph in graphs]
    told = ["not timed" if share is None else f"{share:.1%}" for share in shares]
    bars = {"type": "bar", "orientation": "h", "y": rows, "cliponaxis": False}
    bars |= {"textposition": "outside", "hoverinfo": "text", "constraintext": "none"}
    traces = [
        bars | {"x": [share or 0 for share in shares], "text": told, "showlegend": False}
        | {"marker": {"color": charts.GREY}, "hoverinfo": "skip"}
    ]  # fmt: skip
    executors = list(dict.fromkeys(name for graph in graphs for name in graph["outcomes"]))
    for name in executors:
        outcomes = [graph["outcomes"].get(name) for graph in graphs]
        timed = (own and (own["forward_backward"] or own["forward"]) for own in outcomes)
        wall_ms = [own["wall_ms"] if own else None for own in timed]
        flags = [charts.literal(", ".join(own["flags"] if own else ())) for own in outcomes]
        style = styles.of(name)
        traces.append(
            bars | {"x": [ms or 0 for ms in wall_ms], "text": flags, "xaxis": "x2", "yaxis": "y2"}
            | {"name": style["name"], "marker": {"color": style["marker"]["color"]}}
            | {"hovertext": [charts.literal(f"{name}: {duration(ms)}") for ms in wall_ms]}
        )  # fmt: skip
    layout = {
        "height": charts.rows_height(len(graphs), max(36, 12 + 14 * len(executors))),
        "margin": {"r": 70},
        "xaxis": axis(f"Share of {report['share_of']}", tickformat=".1~%", domain=[0, 0.38]),
        "yaxis": charts.rows_axis(names),
        "xaxis2": axis("Wall ms of a call, with its backward", domain=[0.48, 1], anchor="y2"),
        "yaxis2": charts.rows_axis(names) | {"showticklabels": False, "anchor": "x2"},
    }
    caption = f"{plural(len(report['graphs']), 'graph')}, {plural(len(report['breaks']), 'break')}."
    if len(report["graphs"]) > _MOST_GRAPHS:
        caption += f" These are the first {_MOST_GRAPHS}."
    return View(title, traces, layout, caption)


def _graph_name(graph: Graph) -> str:
    place = graph["place"]
    where = place and place["file"] and f"{PurePath(place['file']).name}:{place['line']}"
    return joined(f"graph {graph['name']}", where, by=", ")
