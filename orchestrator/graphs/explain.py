"""`explain`: what graphs=true does, for any callable in this process."""

import inspect
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd
import torch
from torch.fx import GraphModule

from ..benchmarks.operator.bench import measure_callables
from ..errors import RequestError
from ..measure.exceptions import describe_exception
from ..results import folder
from ..results.files import to_plain, write_json
from ..results.graph_report import Graph, GraphReport
from ..settings.parser import settings_of
from ..workloads.base import WorkloadError
from ..workloads.usercalls import as_batch
from ..workloads.userfiles import user_path
from . import internals, scripts
from . import verdicts as verdicts
from .capture import GraphRecorder, arguments, identify
from .config import GraphConfig, check_executor
from .scripts import Seen, by_name, write_out
from .table import render_graphs

GraphExecutor = str | Callable[[torch.nn.Module], Any]


@dataclass(frozen=True)
class Explanation:
    """`report` is what a record has as `graph_report`, and `frame` a row for each timing in it."""

    report: GraphReport
    frame: pd.DataFrame
    # The function, with each graph under its fastest correct executor, and any new one eager.
    fastest: Callable[..., Any]
    _folder: str | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return render_graphs(self.report, self._folder)


def explain(
    function: Callable[..., Any],
    args: Any = (),
    *more_args: Any,
    executors: Sequence[GraphExecutor] | Mapping[str, GraphExecutor] = ("compile",),
    dynamic: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    inputs: str = "random",
    format: str = "script",
    keep: str = "all",
) -> Explanation:
    """Calls `function` once for each set of arguments, and benchmarks every graph that it has.

    A set is a tuple, or a dict of keywords. An executor is a name, FILE.py:FUNCTION, or a function
    that takes a graph as a module. With `out`, the scripts and the report are kept in that folder.
    torch.compile forgets what it has compiled in this process.
    """
    for key, value in {"inputs": inputs, "format": format, "keep": keep}.items():
        settings_of(GraphConfig)[f"graph_{key}"].convert(value, key)
    chosen, target = _named(executors), None if out is None else user_path(out)
    taken = target and any((target / name).exists() for name in ("graphs", "graphs.json"))
    if target and (target.is_file() or taken):
        raise RequestError(f"out={out} is a file, or already holds graphs. Name a new folder.")
    try:
        batches = [as_batch(each, "explain") for each in (args, *more_args)]
    except WorkloadError as error:
        raise RequestError(f"{error}.") from None

    torch.compiler.reset()
    recorder = GraphRecorder(inputs == "saved")
    compiled = torch.compile(function, backend="eager", dynamic=dynamic)
    with recorder.recording():
        for batch in batches:
            compiled(*batch.args, **batch.kwargs)
    torch.compiler.reset()

    name = folder.file_stem(getattr(function, "__name__", type(function).__name__))
    named = {key: known for key, each in chosen.items() if (known := _known_by(each))}
    with tempfile.TemporaryDirectory() if target is None else nullcontext(target) as place:
        root = Path(place)
        writer = scripts.Writer(root, name, named, as_tests=format == "pytest")
        found = to_plain(write_out([Seen.by(recorder)], writer, 1, list(chosen)))
        loaded = {g["name"]: scripts.load(root / g["file"]) for g in found["graphs"] if g["file"]}
        for graph in (graph for graph in found["graphs"] if graph["file"]):
            _benchmark(graph, loaded[graph["name"]], chosen)
        verdicts.conclude(found, "eager", None, with_backward=True)
        verdicts.tidy(found, root, keep if target else "none")
        if target is not None:
            root.mkdir(parents=True, exist_ok=True)
            write_json(root / "graphs.json", found, indent=1)
    torch.compiler.reset()
    winners = {
        graph["key"]: (loaded[graph["name"]], chosen[graph["fastest"]])
        for graph in found["graphs"]
        if graph["fastest"] not in (None, "eager")
    }
    fastest = torch.compile(
        function, backend=lambda module, _: _under_winner(module, winners), dynamic=dynamic
    )
    frame = pd.DataFrame(verdicts.rows(found))
    return Explanation(found, frame, fastest, str(target) if target else None)


def _named(
    executors: Sequence[GraphExecutor] | Mapping[str, GraphExecutor],
) -> dict[str, GraphExecutor]:
    given = [executors] if isinstance(executors, str) or callable(executors) else executors
    chosen: dict[str, GraphExecutor] = {"eager": "eager"}
    for key, each in given.items() if isinstance(given, Mapping) else ((None, e) for e in given):
        if isinstance(each, str):
            check_executor(each)
            ((name, each),) = by_name([each]).items()
        elif callable(each):
            name = getattr(each, "__name__", type(each).__name__)
        else:
            raise RequestError(f"An executor is a name or a function, not {each!r}.")
        if chosen.setdefault(str(key or name), each) != each:
            raise RequestError(f"Two executors are called {key or name}. Name them in a dict.")
    if len(set(map(str.lower, chosen))) < len(chosen):
        raise RequestError(f"Two executors differ only in letter case: {', '.join(chosen)}.")
    return chosen


def _known_by(executor: GraphExecutor) -> str | None:
    """What a script can find it by. Running the main program again is no way to get at one."""
    if isinstance(executor, str):
        return executor
    home = inspect.getmodule(executor)
    name, file = getattr(executor, "__name__", ""), getattr(home, "__file__", None)
    found = getattr(home, name, None) is executor and getattr(home, "__name__", "") != "__main__"
    return f"{file}:{name}" if found and file else None


def _benchmark(graph: Graph, script: ModuleType, chosen: Mapping[str, GraphExecutor]) -> None:
    torch.compiler.reset()
    try:
        for run in verdicts.runs_of(graph):
            variants, args, declared = getattr(script, run.function)(graph["device"], chosen)
            results = measure_callables(
                variants, args, name="graph", phase=run.phase, timer={"cache": "hot"},
                device=graph["device"], steps=None if run.timed else 1, **declared,
            )  # fmt: skip
            verdicts.add(graph, run, results)
    except Exception as error:
        verdicts.fail(graph, describe_exception(error).text)


def _under_winner(module: GraphModule, winners: Mapping[str, Any]) -> Callable[..., Any]:
    graph, source = identify(module)
    if source is None or graph.key not in winners:
        return internals.runnable(module)
    script, executor = winners[graph.key]
    run = script.executed(executor)
    return lambda *args: run(*arguments(source, args))
