"""Turns what one rank or many have captured into scripts, and the start of a report."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..measure.exceptions import describe_exception
from ..results.graph_report import Graph, GraphBreak, GraphReport, Recompile
from ..workloads.userfiles import locate
from . import scripts, thunder
from .capture import Captured, GraphRecorder

Item = TypeVar("Item")


class Seen(NamedTuple):
    """On one rank."""

    graphs: list[Captured]
    breaks: list[GraphBreak]
    recompiles: list[Recompile]

    @classmethod
    def by(cls, recorder: GraphRecorder) -> "Seen":
        return cls(list(recorder.graphs.values()), recorder.breaks, recorder.recompiles)


def by_name(executors: Iterable[str]) -> dict[str, str]:
    """A short name for each, and what a script knows it by in any directory."""
    found: dict[str, str] = {}
    for executor in executors:
        file, function = locate(executor)
        own = ".py" in executor
        name = (file.stem if function == "make" else function) if own else executor
        while name.lower() in map(str.lower, found):
            name += "_"
        found[name] = f"{os.path.abspath(file)}:{function}" if own else executor  # noqa: PTH100
    return found


def write_out(
    ranks: Sequence[Seen],
    writer: scripts.Writer,
    steps: int,
    executors: list[str],
    tick: Callable[[], None] = lambda: None,
) -> GraphReport:
    """A graph that several ranks have is written once, as the first of them saw it."""
    graphs: dict[str, tuple[Captured, list[int]]] = {}
    for rank, seen in enumerate(ranks):
        for graph in seen.graphs:
            graphs.setdefault(graph.key, (graph, []))[1].append(rank)
    entries, notes = list[Graph](), []
    for number, (graph, owners) in enumerate(graphs.values(), start=1):
        tick()
        file = writer.write(graph, name := str(number))
        if file and {"thunder", "thunderfx"} & set(writer.executors.values()):
            notes += _take_apart(graph, name, writer.root / file)
        entries += scripts.entries(graph, name, file, writer, owners)
    return {
        "graphs": entries,
        "breaks": _once([seen.breaks for seen in ranks]),
        "recompiles": _once([seen.recompiles for seen in ranks]),
        "notes": notes,
        "steps": steps,
        "executors": executors,
        "share_of": "all graphs",
        "share_under": "eager",
    }


def _take_apart(graph: Captured, name: str, script: Path) -> list[str]:
    try:
        thunder.take_apart(graph, scripts.load(script), bool(graph.tensors))
    except Exception as error:
        return [f"Thunder could not take graph {name} apart: {describe_exception(error).text}"]
    return []


def _once(ranks: Sequence[Sequence[Item]]) -> list[Item]:
    """Rank 0's, and then what only later ranks have."""
    found = list(ranks[0])
    for own in ranks[1:]:
        found += [item for item in own if item not in found]
    return found
