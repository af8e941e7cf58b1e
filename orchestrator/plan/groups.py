"""The Hydra config groups, and which of them each kind of benchmark has."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, get_args

from ..workloads.collectives.specs import CollectiveSpec
from ..workloads.models import specs as models
from ..workloads.ops import specs as ops
from .execschema import (
    Compile,
    CudaGraphs,
    Eager,
    FileExecutor,
    FlagGems,
    Liger,
    Thunder,
    ThunderFx,
    Triton,
)
from .netschema import Network
from .opschema import Timer, TimerName
from .runschema import Best, LargestBatch, Local, Nodes, Slurm
from .schema import Ddp, Fp8, Fsdp, Fsdp1, Mesh, MeshName, Precision, PrecisionName, Single

_EXECUTORS = (Eager, Compile, CudaGraphs, Triton, Liger, FlagGems, Thunder, ThunderFx, FileExecutor)


@dataclass(frozen=True)
class Group:
    """The value of its key `tag` says which dataclass describes the rest."""

    tag: str
    kinds: Mapping[str, type[Any]]


GROUPS: Mapping[str, Group] = MappingProxyType(
    {
        "model": Group("family", models.FAMILIES),
        "op": Group("family", ops.FAMILIES),
        "collective": Group("family", {"collective": CollectiveSpec}),
        "strategy": Group(
            "name",
            {"single": Single, "ddp": Ddp, "fsdp": Fsdp, "fsdp1": Fsdp1}
            | dict.fromkeys(get_args(MeshName), Mesh),
        ),
        "executor": Group("name", {kind.name: kind for kind in _EXECUTORS}),
        "precision": Group(
            "name", dict.fromkeys(get_args(PrecisionName), Precision) | {"fp8": Fp8}
        ),
        "network": Group("name", {"custom": Network}),
        "timer": Group("name", dict.fromkeys(get_args(TimerName), Timer)),
        "launcher": Group("name", {"local": Local, "nodes": Nodes, "slurm": Slurm}),
        "search": Group("name", {"batch": LargestBatch, "best": Best}),
    }
)
WORKLOADS = ("model", "op", "collective")
# What a run has one of, however many cases it has.
RUN_KEYS = ("launcher", "search", "replicates", "dry_run", "out")


def groups_of(schema: type[Any]) -> list[str]:
    return [group for group in GROUPS if group in schema.__dataclass_fields__]
