"""What graphs=true found, on the terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..display.tables import Row, paragraphs, table, wrapped
from ..display.text import (
    MISSING,
    abridged,
    joined,
    number,
    one_line,
    plural,
    printable,
    ranges,
    shortened,
)
from ..results.graph_report import CodePlace, Graph, GraphReport
from .verdicts import phases_of

MOST_LINES = 4


def render_graphs(report: GraphReport, root: str | None) -> str:
    graphs, steps = report["graphs"], report["steps"]
    counts = [
        plural(sum(graph["role"] is None for graph in graphs), "graph"),
        plural(len(report["breaks"]), "break"),
        plural(sum(not item["refused"] for item in report["recompiles"]), "recompile"),
    ]
    lines = [joined(", ".join(counts), steps > 1 and f"in {steps} steps")]
    for item in report["breaks"]:
        lines += wrapped("break      ", f"{_where(item)}: {item['reason']}. {item['explanation']}")
    refusal = ". That was over the recompile limit, so such calls ran uncompiled"
    causes = (
        f"{_where(own)}: {'; '.join(own['causes'][:2])}{refusal if own['refused'] else ''}"
        for own in report["recompiles"]
    )
    lines += _counted("recompile  ", causes)
    notes = list(report["notes"])
    if any(graph["share"] is not None for graph in graphs):
        notes.append(
            f"Each graph is timed alone, with a hot cache. Its share is an estimate: its calls "
            f"times its time under {report['share_under']}, over the time of {report['share_of']}."
        )
    sections = (list(_graph(graph, report, root)) for graph in graphs)
    footer = [line for note in notes for line in wrapped("note: ", note)]
    return "\n".join(paragraphs([lines, *sections, footer]))


def _counted(label: str, texts: Iterable[str], most: int | None = None) -> Iterator[str]:
    for text, times in Counter(texts).most_common(most):
        yield from wrapped(label, joined(text, times > 1 and f"({times} times)"))


def _where(place: CodePlace | None) -> str:
    if not place or not place["file"]:
        return "in torch's own code"
    last = place.get("last_line", place["line"])
    lines = joined(place["line"], last != place["line"] and last, by="-")
    return f"{Path(place['file']).name}:{lines} in {place['function']}"


def _graph(graph: Graph, report: GraphReport, root: str | None) -> Iterator[str]:
    facts = [graph["role"] or _where(graph["place"]), plural(graph["operations"], "operation")]
    if graph["share"] is not None:
        facts.insert(0, f"{graph['share']:.0%} of {report['share_of']}")
    if len({tuple(each["ranks"]) for each in report["graphs"]}) > 1:
        facts.append(f"on rank {ranges(graph['ranks'])}")
    yield from wrapped(f"graph {graph['name']}: ", ", ".join(facts))
    for shapes in graph["shapes"][:MOST_LINES] if graph["role"] is None else ():
        timed = len(graph["shapes"]) > 1 and shapes["inputs"] == graph["timed_shapes"]
        text = joined(_shapes(shapes["inputs"]), timed and "(timed)")
        yield from wrapped(f"  {plural(shapes['calls'], 'call')}: ", text)
    yield from _counted("  split: ", graph["splits"], MOST_LINES)
    if graph["unwritten"]:
        yield from wrapped("  ", f"It has no script and is not timed, since {graph['unwritten']}.")
    yield from _table(graph)
    for name, outcome in graph["outcomes"].items():
        yield from wrapped(f"  {one_line(name)}: ", outcome["reason"]) if outcome["reason"] else ()
    warnings = (text for outcome in graph["outcomes"].values() for text in outcome["warnings"])
    for text in dict.fromkeys(warnings):
        yield from wrapped("  warning: ", text)
    if graph["file"]:
        yield printable(f"  {Path(root or '', graph['file'])}")


def _shapes(inputs: Sequence[Sequence[int] | int]) -> str:
    texts = [f"int {own}" if isinstance(own, int) else "x".join(map(str, own)) for own in inputs]
    return abridged(texts, 6) or "no tensors but weights and scalars"


def _table(graph: Graph) -> list[str]:
    phases, rows = phases_of(graph), []
    names = shortened(graph["outcomes"], 12)
    for label, (name, outcome) in zip(names, graph["outcomes"].items(), strict=True):
        timed = [outcome[phase] if outcome["status"] == "ok" else None for phase in phases]
        both = ((own["wall_ms"], own["kernel_ms"]) if own else (None, None) for own in timed)
        cells = [number(ms, 3) for pair in both for ms in pair]
        peak = timed[-1]["peak_bytes"] if timed[-1] else None
        error = MISSING if outcome["error"] is None else f"{outcome['error']:.0e}"
        verdict = "unchecked" if outcome["against"] == "nothing" else ""
        verdict = "fastest" if name == graph["fastest"] else verdict
        verdict = ", ".join(outcome["flags"]).upper() or verdict
        rows.append(Row(f"  {label}", [*cells, number(peak and peak / 2**20, 3), error], verdict))
    words = {"forward": "forward", "forward_backward": "fwd+bwd"}
    titles = [f"{words[phase]}\n{kind} ms" for phase in phases for kind in ("wall", "kernel")]
    return table([*titles, "peak\nMiB", "error"], rows) if rows else []
