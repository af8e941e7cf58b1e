"""Where in the user's code something happened."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Node

from ..results.graph_report import CodePlace

_TORCH = f"{Path(torch.__file__).parent}/"
# The code that runs a model, and generated code.
_OURS = ("benchmarks", "executors", "graphs", "measure", "parallel", "torch_internals")
_NOBODYS = (*(str(Path(__file__).parents[1] / name) for name in _OURS), "<")


class SourceLocation(NamedTuple):
    file: str
    line: int
    function: str


def place(file: str, line: int | None, function: str) -> SourceLocation:
    """Dynamo renames what is left of a function after a break."""
    while match := re.fullmatch(r"torch_dynamo_resume_in_(.*)_at_\d+", function):
        function = match[1]
    return SourceLocation(file, line or 0, function)


def own(stack: Iterable[SourceLocation]) -> list[SourceLocation]:
    """Outermost first, without torch's frames unless there are no others."""
    frames = [frame for frame in stack if not frame.file.startswith(_NOBODYS)]
    return [frame for frame in frames if not frame.file.startswith(_TORCH)] or frames


def of_node(node: Node) -> list[SourceLocation]:
    found = re.findall(r'^ *File "(.*)", line (\d+), in (.*)$', node.stack_trace or "", re.M)
    return own(place(file, int(line), function) for file, line, function in found)


def span(nodes: Sequence[Node]) -> CodePlace | None:
    """The function in which a graph starts, and the lines of it that the graph covers."""
    frames = [stack[0] for node in nodes if (stack := of_node(node))]
    if not frames:
        return None
    first = frames[0]
    lines = [f.line for f in frames if (f.file, f.function) == (first.file, first.function)]
    return CodePlace(
        file=first.file, line=min(lines), function=first.function, last_line=max(lines)
    )
