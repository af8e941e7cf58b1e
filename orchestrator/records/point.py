"""A plan: the points of a run, with nothing left on `auto`. `resume` runs it as it was saved."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .case import Case
from .group import Group


@dataclass(frozen=True, kw_only=True)
class Point:
    """A model's case, which is a group of one, or an operator's groups."""

    arguments: tuple[str, ...]
    groups: tuple[Group, ...]
    timeout_s: float | None
    compile_timeout_s: float
    peak_tflops: float | None
    peak_gb_per_s: float | None = None
    # Warnings go into its records, and notes only into the report.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    shared_device: bool = False
    # Why it cannot run.
    skip: str | None = None

    @property
    def case(self) -> Case:
        return self.groups[0].case

    def to_json(self) -> dict[str, Any]:
        """The groups differ only in shape and dtype, so one stands for all."""
        sizes = [(group.case.shape, group.case.dtype) for group in self.groups]
        return {**vars(self), "groups": {"first": self.groups[0], "sizes": sizes}}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Point":
        first = Group.from_json(data["groups"]["first"])
        cases = (
            replace(first.case, shape=None if shape is None else tuple(shape), dtype=dtype)
            for shape, dtype in data["groups"]["sizes"]
        )
        texts = {name: tuple(data[name]) for name in ("arguments", "warnings", "notes")}
        return cls(**{**data, **texts, "groups": tuple(replace(first, case=c) for c in cases)})


@dataclass(frozen=True)
class Task:
    """The unit of execution: one launch of one group."""

    point: Point
    group: Group
    replicate: int = 0

    @property
    def case(self) -> Case:
        return self.group.case
