"""What analysis relies on in the free-form parts of a record. They may hold more."""

from typing import Any, NotRequired, TypedDict


class Topology(TypedDict):
    nodes: NotRequired[int]
    gpus: list[dict[str, Any]]


class Environment(TypedDict):
    versions: dict[str, str | None]
    variables: dict[str, str]
    topology: Topology
    device: str
    driver: str | None
    host: str
    cpu: str
    cores: int
    memory_bytes: int
    git_commit: str | None
    git_dirty: bool | None
    code_fingerprint: str


class GraphPlace(TypedDict):
    file: str
    line: int


class GraphTimes(TypedDict):
    wall_ms: float | None
    kernel_ms: float | None


class GraphOutcome(TypedDict):
    flags: list[str]
    forward: GraphTimes | None
    forward_backward: GraphTimes | None


class Graph(TypedDict):
    name: str
    place: GraphPlace | None
    share: float | None
    fastest: str | None
    outcomes: dict[str, GraphOutcome]


class GraphReport(TypedDict):
    graphs: list[Graph]
    breaks: list[Any]
    share_of: str
