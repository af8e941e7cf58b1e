"""A record's `graph_report`. docs/graphs.md describes every field."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

GraphPhase = Literal["forward", "forward_backward"]


class CodePlace(TypedDict):
    """All None for torch's own code."""

    file: str | None
    line: int | None
    function: str | None
    last_line: NotRequired[int]


class GraphBreak(CodePlace):
    reason: str
    explanation: str


class Recompile(CodePlace):
    causes: list[str]
    refused: bool


class GraphTimes(TypedDict):
    wall_ms: float
    kernel_ms: float | None
    interval_ms: list[float | None]
    peak_bytes: int | None


class GraphOutcome(TypedDict):
    """One graph under one executor."""

    status: str
    reason: str | None
    against: str | None
    error: float | None
    limit: float | None
    forward: GraphTimes | None
    forward_backward: GraphTimes | None
    warnings: list[str]
    flags: list[str]


class ShapeCalls(TypedDict):
    inputs: Sequence[Any]
    calls: int


class Graph(TypedDict):
    name: str
    key: str
    role: str | None
    place: CodePlace | None
    operations: int
    device: str
    ranks: list[int]
    calls: int
    step_calls: int
    step_repeats: int
    shapes: list[ShapeCalls]
    timed_shapes: Sequence[Any] | None
    backward: bool | None
    dropout: bool
    tf32: bool | None
    splits: list[str]
    file: str | None
    unwritten: str | None
    outcomes: dict[str, GraphOutcome]
    fastest: str | None
    step_ms: float | None
    share: float | None


class GraphReport(TypedDict):
    graphs: list[Graph]
    breaks: list[GraphBreak]
    recompiles: list[Recompile]
    notes: list[str]
    steps: int
    executors: list[str]
    share_of: str
    share_under: str
