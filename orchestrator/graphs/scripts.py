"""Writes the graphs that one rank or many have captured as scripts, and starts their report."""

import importlib.util
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from .. import __version__
from ..measure.exceptions import describe_exception
from ..results import folder
from ..results.files import save
from ..results.graph_report import Graph, GraphBreak, GraphReport, Recompile
from ..workloads.userfiles import locate
from . import thunder
from .capture import Captured, GraphRecorder

MOST_SHAPES = 20
_USAGE = """
    python FILE [EXECUTOR ...] [--device cpu] [--steps 20]
    python -m orchestrator +op=file op.path=FILE phase=forward_backward

The first checks each executor against eager and times it.
It needs only {needs}.
"""
_TEST = """

def test_{name}():
    prepare(DEVICE)
    assert check(as_recorded({executor!r})) is None
"""


@dataclass(frozen=True)
class Writer:
    """`executors` gives each name what a script knows it by."""

    root: Path
    stem: str
    executors: Mapping[str, str]
    as_tests: bool
    thunder: Mapping[str, Any] = field(default_factory=dict)

    def write(self, graph: Captured, name: str) -> Path | None:
        """The script's path inside `root`, if there can be one."""
        if graph.unwritable or not graph.examples:
            return None
        stem = re.sub(r"\W", "_", f"{'test_' if self.as_tests else ''}{self.stem}_{name}")
        path, tensors = Path(folder.GRAPHS, f"{stem}.py"), graph.tensors.get(graph.usual_shapes)
        (self.root / folder.GRAPHS).mkdir(parents=True, exist_ok=True)
        if tensors is not None:
            with (self.root / path.with_suffix(".pt")).open("wb") as file:
                torch.save(tensors, file)
        save(self.root / path, self._text(graph, name, None if tensors is None else f"{stem}.pt"))
        return path

    def _text(self, graph: Captured, name: str, saved: str | None) -> str:
        harness = Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
        _, start, _, end = re.split(r'"""\n\n(?=import argparse)|# The graph \w+ here\.\n', harness)
        packages = {module.partition(".")[0] for module in graph.imports} - {"torch"}
        needs = ", ".join(["torch", *sorted(packages)]) + " and the executors that it names"
        record: dict[str, Any] = {
            "versions": _versions(),
            "executors": dict(self.executors),
            "thunder": dict(self.thunder),
            "saved": saved,
        } | graph.examples[graph.usual_shapes]
        imports = "".join(f"\nimport {module}" for module in graph.imports)
        inputs = "".join(f"        {spec!r},\n" for spec in record.pop("inputs"))
        fields = "".join(f"    {key!r}: {value!r},\n" for key, value in record.items())
        tests = (
            _TEST.format(name=re.sub(r"\W", "_", folder.file_stem(name)), executor=executor)
            for name, executor in self.executors.items()
            if self.as_tests and name != "eager"
        )
        return "".join(
            [
                f'"""Graph {name} of {self.stem}, as torch.compile captured it.\n',
                _USAGE.format(needs=needs),
                '"""\n\n',
                start.replace("\n\n#", f"{imports}\n\n#", 1),
                f"DEVICE = {graph.device!r}\n",
                f"RECORD = {{\n{fields}    'inputs': [\n{inputs}    ],\n}}\n\n\n",
                graph.code + "\n",
                end,
                *tests,
                '\n\nif __name__ == "__main__":\n    sys.exit(main())\n',
            ]
        )


def _versions() -> dict[str, str | None]:
    found = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "python": platform.python_version(),
        "orchestrator": __version__,
    }
    for package in ("triton", "lightning-thunder", "transformers"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def entries(
    graph: Captured, name: str, file: Path | None, writer: Writer, ranks: Sequence[int]
) -> Iterator[Graph]:
    """Writes the graph's parts, and yields what is known of it and them before they are timed."""
    example = graph.examples[graph.usual_shapes] if file else {}
    yield {
        "name": name,
        "key": graph.key,
        "role": graph.role,
        "place": graph.place,
        "operations": graph.operations,
        "device": graph.device,
        "ranks": list(ranks),
        "calls": graph.calls.total(),
        "step_calls": graph.step_calls,
        "step_repeats": graph.step_repeats,
        "shapes": [{"inputs": s, "calls": n} for s, n in graph.calls.most_common(MOST_SHAPES)],
        "timed_shapes": graph.usual_shapes if file else None,
        "backward": example.get("backward"),
        "dropout": "* DROPOUT" in graph.code,
        "tf32": example.get("tf32"),
        "splits": list(graph.splits),
        "file": str(file) if file else None,
        "unwritten": None if file else graph.unwritable or "it never ran to its end",
        "outcomes": {},
        "fastest": None,
        "step_ms": None,
        "share": None,
    }
    for number, part in enumerate(graph.parts, start=1):
        part.step_calls, part.step_repeats = graph.step_calls, graph.step_repeats
        own = f"{name}.{number}"
        yield from entries(part, own, writer.write(part, own), writer, ranks)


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
    writer: Writer,
    steps: int,
    executors: list[str],
    tick: Callable[[], None] = lambda: None,
) -> GraphReport:
    """A graph that several ranks have is written once, as the first of them saw it."""
    graphs: dict[str, tuple[Captured, list[int]]] = {}
    for rank, seen in enumerate(ranks):
        for graph in seen.graphs:
            graphs.setdefault(graph.key, (graph, []))[1].append(rank)
    described, notes = list[Graph](), []
    for number, (graph, owners) in enumerate(graphs.values(), start=1):
        tick()
        file = writer.write(graph, name := str(number))
        if file and {"thunder", "thunderfx"} & set(writer.executors.values()):
            notes += _take_apart(graph, name, writer.root / file)
        described += entries(graph, name, file, writer, owners)
    return {
        "graphs": described,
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
        thunder.take_apart(graph, load(script), bool(graph.tensors))
    except Exception as error:
        return [f"Thunder could not take graph {name} apart: {describe_exception(error).text}"]
    return []


def _once(ranks: Sequence[Sequence[Item]]) -> list[Item]:
    """Rank 0's, and then what only later ranks have."""
    found = list(ranks[0])
    for own in ranks[1:]:
        found += [item for item in own if item not in found]
    return found
