"""A back end for torch.compile that runs each graph as it is, and notes what it sees."""

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ..benchmarks.operator.correctness import tf32_allowed
from ..benchmarks.operator.operands import identical
from ..results.case import digest
from ..results.graph_report import CodePlace, GraphBreak, Recompile
from . import inputs, internals, places
from .source import Source, example, placeholders
from .spelling import Unwritable

# A graph that is called with more sets of shapes than this gets its script from one of the first.
MOST_EXAMPLES = 8
Shapes = tuple[Any, ...]


@dataclass
class Captured:
    """One graph. It can be sent to another rank."""

    key: str
    place: CodePlace | None
    operations: int
    device: str
    code: str = ""
    imports: Sequence[str] = ()
    unwritable: str | None = None
    calls: Counter[Shapes] = field(default_factory=Counter)
    # In the last step: all calls, and those with which a checkpoint repeats an earlier one.
    step_calls: int = 0
    step_repeats: int = 0
    # For each set of shapes, what a script records, and on request the tensors.
    examples: dict[Shapes, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[Shapes, list[Any]] = field(default_factory=dict)
    # Of a part of another graph: what it is. Of that graph: why Thunder split it.
    role: str | None = None
    splits: Sequence[str] = ()
    parts: list["Captured"] = field(default_factory=list)

    @property
    def usual_shapes(self) -> Shapes:
        return max(self.examples, key=self.calls.__getitem__)


def identify(module: GraphModule) -> tuple[Captured, Source | None]:
    """Graphs that do the same to inputs of the same kind have the same `key`."""
    fakes = list(map(example, placeholders(module)))
    results = [fake for fake in map(example, module.graph.nodes) if isinstance(fake, Tensor)]
    device = next((fake.device.type for fake in results if not fake.is_cpu), "cpu")
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    kinds = [
        (f.shape, f.stride(), f.dtype, f.requires_grad) if type(f).__name__ == "FakeTensor" else 0
        for f in fakes
    ]
    graph, source = Captured("", places.span(calls), len(calls), device), None
    try:
        source = Source(module, device)
        graph.code, graph.imports = source.code, source.imports
    except Unwritable as error:
        graph.unwritable = str(error)
    graph.key = digest([graph.code or str(module.graph), repr(kinds), repr(_modes(device))])
    return graph, source


def arguments(source: Source, args: Sequence[Any]) -> list[Any]:
    """Those of a script's Graph, from those that Dynamo gives its own."""
    return [args[n].item() if n in source.floats else args[n] for n in source.taken]


class GraphRecorder:
    def __init__(self, keeps_tensors: bool) -> None:
        self.graphs: dict[str, Captured] = {}
        self.breaks: list[GraphBreak] = []
        self.recompiles: list[Recompile] = []
        self._keeps_tensors = keeps_tensors

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside the block, every torch.compile has this back end."""
        with (
            internals.observed(self._broke, self._recompiled, self._refused),
            torch.compiler.set_stance(force_backend=lambda module, _: self.watch(module)),
        ):
            yield

    def start_step(self) -> None:
        for graph in self.graphs.values():
            graph.step_calls = graph.step_repeats = 0

    def watch(self, module: GraphModule, role: str | None = None) -> Callable[..., Any]:
        found, source = identify(module)
        found.role = role
        graph, run = self.graphs.setdefault(found.key, found), internals.runnable(module)

        def call(*args: Any) -> Any:
            shapes = _shapes([args[n] for n in source.taken] if source else args)
            graph.calls[shapes] += 1
            graph.step_calls += 1
            graph.step_repeats += internals.in_backward()
            wanted = shapes not in graph.examples and len(graph.examples) < MOST_EXAMPLES
            if source is None or graph.unwritable or not wanted:
                return run(*args)
            return self._run_and_note(graph, source, shapes, run, args)

        return call

    def _run_and_note(
        self, graph: Captured, source: Source, shapes: Shapes, run: Any, args: Sequence[Any]
    ) -> Any:
        own = arguments(source, args)
        try:
            specs = [inputs.describe(value, graph.device) for value in own]
        except Unwritable as error:
            graph.unwritable = str(error)
            return run(*args)
        tensors = {n: value for n, value in enumerate(own) if isinstance(value, Tensor)}
        versions = {n: internals.version_of(tensor) for n, tensor in tensors.items()}
        # Batch norm changes its statistics without saying so.
        copies = {n: tensor.clone() for n, tensor in tensors.items() if not tensor.requires_grad}
        if self._keeps_tensors:
            graph.tensors[shapes] = [_on_host(value) for value in own]
        modes, outputs = _modes(graph.device), run(*args)
        changes = [
            n
            for n, tensor in tensors.items()
            if internals.version_of(tensor) != versions[n]
            or (n in copies and not identical(tensor, copies[n]))
        ]
        places_of = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
        if any(places_of[tensors[n].untyped_storage().data_ptr()] > 1 for n in changes):
            graph.unwritable = "it changes an input that shares memory with another"
        returned = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
        returned += [tensors[n] for n in changes]
        graph.code = source.constants() + source.code
        graph.examples[shapes] = modes | {
            "compute_dtype": _coarsest(graph.code, specs, modes["autocast"]),
            "backward": any(getattr(each, "grad_fn", None) is not None for each in returned)
            and modes["grad_enabled"],
            "changes": changes,
            "dynamic": {n: dims for n, dims in enumerate(source.dynamic) if dims},
            "inputs": specs,
        }
        return outputs

    def _broke(self, kind: str, explanation: str, stack: Sequence[traceback.FrameSummary]) -> None:
        frames = places.own(places.place(f.filename, f.lineno, f.name) for f in stack)
        file, line, function = frames[-1] if frames else (None, None, None)
        where = CodePlace(file=file, line=line, function=function)
        found: GraphBreak = {**where, "reason": kind, "explanation": explanation}
        # Dynamo meets a break once for each function that leads to it.
        if not any({**known, "explanation": explanation} == found for known in self.breaks):
            self.breaks.append(found)

    def _recompiled(self, code: Any, guards: Sequence[str]) -> None:
        file, line, function = places.place(code.co_filename, code.co_firstlineno, code.co_name)
        # Each starts with the number of the compile whose guard it is, and may end in a comment.
        causes = (re.sub(r"^\d+/\d+: |\s+#.*", "", text.partition("\n")[0]) for text in guards)
        distinct = list(dict.fromkeys(causes))
        self.recompiles.append(
            Recompile(file=file, line=line, function=function, causes=distinct, refused=False)
        )

    def _refused(self) -> None:
        for recompile in self.recompiles[-1:]:
            recompile["refused"] = True


def _shapes(args: Sequence[Any]) -> Shapes:
    """Of the tensors that are no weights, and the integers, which may be sizes too."""
    return tuple(
        arg if isinstance(arg, int) else tuple(arg.shape)
        for arg in args
        if isinstance(arg, int) or (isinstance(arg, Tensor) and arg.ndim)
        if not isinstance(arg, nn.Parameter)
    )


def _on_host(value: Any) -> Tensor | None:
    return value.detach().to("cpu", copy=True).contiguous() if isinstance(value, Tensor) else None


def _modes(device: str) -> dict[str, Any]:
    casts = torch.is_autocast_enabled(device)
    return {
        "grad_enabled": torch.is_grad_enabled(),
        "autocast": str(torch.get_autocast_dtype(device)).removeprefix("torch.") if casts else None,
        "tf32": device == "cuda" and tf32_allowed(),
    }


def _coarsest(code: str, specs: Sequence[Any], autocast: str | None) -> str | None:
    """The floating dtype with the fewest digits that the graph computes in."""
    given = {autocast, *(spec["dtype"] for spec in specs if isinstance(spec, dict))}
    methods = {"bfloat16": "bfloat16", "float16": "half", "float32": "float"}
    for name, method in methods.items():
        if name in given or re.search(rf"torch\.{name}\b|\.{method}\(", code):
            return name
    return None
