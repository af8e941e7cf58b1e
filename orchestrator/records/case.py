"""The description of one measurement."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["model", "emulation", "operator", "collective"]
EXTRAS = ("checked", "breakdown", "profiled", "graph_options")
# What goes on top of an executor. A case names these only where they are on.
STEP_SWITCHES = ("cudagraphs", "tune_matmuls")
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class Case:
    """One measurement with nothing left on `auto`. A setting that has no effect on it is None."""

    workload: str
    workload_args: Mapping[str, Any]
    strategy: str
    strategy_args: Mapping[str, Any] = field(default_factory=dict)
    executor: str
    executor_args: Mapping[str, Any] = field(default_factory=dict)
    variant: str | None = None
    phase: str
    device: str
    world_size: int
    precision: str
    dtype: str
    shape: tuple[int, ...] | None
    batch_size: int | None = None
    seq_len: int | None = None
    grad_accum: int = 1
    global_batch_size: int | None = None
    checkpointing: str | None = None
    optimizer: str | None = None
    optimizer_impl: str | None = None
    lr: float | None = None
    grad_clip: float | None = None
    # An operator's counts are None where the sampling decides them.
    warmup: int | None
    steps: int | None
    seed: int
    # Only an operator has one.
    timer: Mapping[str, Any] | None = None
    env: Mapping[str, str] | None = None
    fp8_recipe: str | None = None
    # If one device plays the job: its `ranks_per_node`, and the `network` of its forecast.
    emulation: Mapping[str, Any] | None = None
    # These add to what is found out about a measurement, and do not make it another one.
    checked: bool | None = None
    breakdown: bool | None = None
    profiled: bool | None = None
    # With graphs=true: its `executors`, `inputs`, `format` and `keep`.
    graph_options: Mapping[str, Any] | None = None

    @property
    def kind(self) -> Kind:
        return kind_of(vars(self))

    @property
    def processes(self) -> int:
        """The ranks that really run."""
        return 1 if self.emulation else self.world_size

    @property
    def size_bytes(self) -> int:
        """Of a collective's buffer."""
        return size_of(vars(self))

    @property
    def captures_step(self) -> bool:
        return self.executor == "cudagraphs" or bool(self.executor_args.get("cudagraphs"))

    @property
    def is_operator(self) -> bool:
        return self.timer is not None

    @property
    def file(self) -> str | None:
        """FILE.py:FUNCTION, if the workload is the user's own."""
        return self.workload_args["path"] if self.workload_args["family"] == "file" else None

    @property
    def id(self) -> str:
        """A hash of the settings. None is left out, so a new optional setting changes no id."""
        return digest(_without_none(vars(self) | dict.fromkeys(EXTRAS)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Case":
        shape = data["shape"]
        return cls(**{**data, "shape": None if shape is None else tuple(shape)})


def kind_of(case: Mapping[str, Any]) -> Kind:
    """Of a case as a record of any release holds it."""
    if case.get("timer"):
        return "operator"
    if case["workload_args"]["family"] == "collective":
        return "collective"
    return "emulation" if case.get("emulation") else "model"


def size_of(case: Mapping[str, Any]) -> int:
    return case["shape"][0] * ITEM_BYTES[case["dtype"]]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value
