"""The report of graphs=true on the terminal. It fits 80 columns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .graphs import phases_of
from .optable import wrapped
from .plaintext import one_line, printable, shortened
from .units import MISSING, number, plural, ranges

Entry = Mapping[str, Any]
MOST_LINES = 4


def render_graphs(report: Entry, root: str | None) -> str:
    graphs, steps = report["graphs"], report["steps"]
    counts = [
        plural(sum(graph["role"] is None for graph in graphs), "graph"),
        plural(len(report["breaks"]), "break"),
        plural(sum(not item["refused"] for item in report["recompiles"]), "recompile"),
    ]
    lines = [", ".join(counts) + f" in {steps} steps" * (steps > 1)]
    for item in report["breaks"]:
        lines += wrapped("break      ", f"{_where(item)}: {item['reason']}. {item['explanation']}")
    refusal = ". That was over the recompile limit, so such calls ran uncompiled"
    causes = Counter(
        f"{_where(item)}: {'; '.join(item['causes'][:2])}{refusal * item['refused']}"
        for item in report["recompiles"]
    )
    for text, count in causes.items():
        lines += wrapped("recompile  ", text + f" ({count} times)" * (count > 1))
    for graph in graphs:
        lines += ["", *_graph(graph, report, root)]
    notes = list(report["notes"])
    if any(graph["share"] is not None for graph in graphs):
        notes.append(
            f"Each graph is timed alone, with a hot cache. Its share is an estimate: its calls "
            f"times its time under {report['share_under']}, over the time of {report['share_of']}."
        )
    lines += [""] * bool(notes) + [line for note in notes for line in wrapped("note: ", note)]
    return "\n".join(line.rstrip() for line in lines)


def _where(place: Entry | None) -> str:
    if not place or not place["file"]:
        return "in torch's own code"
    last = place.get("last_line", place["line"])
    lines = f"{place['line']}" + f"-{last}" * (last != place["line"])
    return f"{Path(place['file']).name}:{lines} in {place['function']}"


def _graph(graph: Entry, report: Entry, root: str | None) -> Iterator[str]:
    facts = [graph["role"] or _where(graph["place"]), plural(graph["operations"], "operation")]
    if graph["share"] is not None:
        facts.insert(0, f"{graph['share']:.0%} of {report['share_of']}")
    if len({tuple(each["ranks"]) for each in report["graphs"]}) > 1:
        facts.append(f"on rank {ranges(graph['ranks'])}")
    yield from wrapped(f"graph {graph['name']}: ", ", ".join(facts))
    for shapes in graph["shapes"][:MOST_LINES] if graph["role"] is None else ():
        timed = len(graph["shapes"]) > 1 and shapes["inputs"] == graph["timed_shapes"]
        text = _shapes(shapes["inputs"]) + " (timed)" * timed
        yield from wrapped(f"  {plural(shapes['calls'], 'call')}: ", text)
    for text, count in Counter(graph["splits"]).most_common(MOST_LINES):
        yield from wrapped("  split: ", text + f" ({count} times)" * (count > 1))
    if graph["unwritten"]:
        yield from wrapped("  ", f"It has no script and is not timed, since {graph['unwritten']}.")
    yield from _table(graph)
    for name, outcome in graph["outcomes"].items():
        yield from wrapped(f"  {one_line(name)}: ", outcome["reason"]) if outcome["reason"] else ()
    doubts = (text for outcome in graph["outcomes"].values() for text in outcome["warnings"])
    for text in dict.fromkeys(doubts):
        yield from wrapped("  warning: ", text)
    if graph["file"]:
        yield printable(f"  {Path(root or '', graph['file'])}")


def _shapes(inputs: Sequence[Sequence[int] | int]) -> str:
    texts = [
        f"int {shape}" if isinstance(shape, int) else "x".join(map(str, shape)) for shape in inputs
    ]
    more = f" and {len(texts) - 6} more" * (len(texts) > 6)
    return ", ".join(texts[:6]) + more if texts else "no tensors but weights and scalars"


def _table(graph: Entry) -> Iterator[str]:
    phases = phases_of(graph)
    kinds = ["wall_ms", *["kernel_ms"] * (graph["device"] == "cuda")]
    columns = [(phase, kind) for phase in phases for kind in kinds]
    titles = {"forward": "forward", "forward_backward": "fwd+bwd"}
    rows = [
        ["", *(titles[phase] for phase, _ in columns), "peak", "", ""],
        ["", *(kind.replace("_", " ") for _, kind in columns), "MiB", "error", ""],
    ]
    labels = shortened(graph["outcomes"], 12)
    for label, (name, outcome) in zip(labels, graph["outcomes"].items(), strict=True):
        timed = outcome if outcome["status"] == "ok" else dict.fromkeys(phases)
        times = [number((timed[phase] or {}).get(kind), 3) for phase, kind in columns]
        peak = (timed[phases[-1]] or {}).get("peak_bytes")
        error = MISSING if outcome["error"] is None else f"{outcome['error']:.0e}"
        verdict = ", ".join(outcome["flags"]).upper() or "fastest" * (name == graph["fastest"])
        verdict = verdict or "unchecked" * (outcome["against"] == "nothing")
        rows.append([label, *times, number(peak and peak / 2**20, 3), error, verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if graph["outcomes"] else ():
        cells = [cell.rjust(width) for cell, width in zip(row[1:-1], widths[1:], strict=False)]
        yield " ".join([" ", row[0].ljust(widths[0]), *cells, row[-1]])
