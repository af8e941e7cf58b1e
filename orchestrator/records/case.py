"""The description of one measurement."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
        return digest(_without_none(vars(self)))

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Case":
        shape = data["shape"]
        return cls(**{**data, "shape": None if shape is None else tuple(shape)})


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return value
