"""The Hydra config groups, and which of them each kind of benchmark has."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, get_args

from ..workloads.models import specs as models
from ..workloads.ops import specs as ops
from .opschema import Timer, TimerName
from .runschema import Best, LargestBatch, Local, Nodes, Slurm
from .schema import (
    Compile,
    Ddp,
    Eager,
    Fsdp,
    Fsdp1,
    Mesh,
    MeshName,
    Precision,
    PrecisionName,
    Single,
)


@dataclass(frozen=True)
class Group:
    """The value of its key `tag` says which dataclass describes the rest."""

    tag: str
    kinds: Mapping[str, type[Any]]


GROUPS: Mapping[str, Group] = MappingProxyType(
    {
        "model": Group("family", models.FAMILIES),
        "op": Group("family", ops.FAMILIES),
        "strategy": Group(
            "name",
            {"single": Single, "ddp": Ddp, "fsdp": Fsdp, "fsdp1": Fsdp1}
            | dict.fromkeys(get_args(MeshName), Mesh),
        ),
        "executor": Group("name", {"eager": Eager, "compile": Compile}),
        "precision": Group("name", dict.fromkeys(get_args(PrecisionName), Precision)),
        "timer": Group("name", dict.fromkeys(get_args(TimerName), Timer)),
        "launcher": Group("name", {"local": Local, "nodes": Nodes, "slurm": Slurm}),
        "search": Group("name", {"batch": LargestBatch, "best": Best}),
    }
)
WORKLOADS = ("model", "op")
# What a run has one of, however many cases it has.
RUN_KEYS = ("launcher", "search", "replicates", "dry_run", "out")


def groups_of(schema: type[Any]) -> list[str]:
    return [group for group in GROUPS if group in schema.__dataclass_fields__]
