"""The Hydra config groups, and which of them each kind of benchmark has."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, get_args

from ..workloads.models import specs as models
from ..workloads.ops import specs as ops
from .opschema import Timer, TimerName
from .schema import Compile, Ddp, Eager, Fsdp, Precision, PrecisionName, Single


@dataclass(frozen=True)
class Group:
    """The value of its key `tag` says which dataclass describes the rest."""

    tag: str
    kinds: Mapping[str, type[Any]]


GROUPS: Mapping[str, Group] = MappingProxyType(
    {
        "model": Group("family", models.FAMILIES),
        "op": Group("family", ops.FAMILIES),
        "strategy": Group("name", {"single": Single, "ddp": Ddp, "fsdp": Fsdp}),
        "executor": Group("name", {"eager": Eager, "compile": Compile}),
        "precision": Group("name", dict.fromkeys(get_args(PrecisionName), Precision)),
        "timer": Group("name", dict.fromkeys(get_args(TimerName), Timer)),
    }
)
WORKLOADS = ("model", "op")


def groups_of(schema: type[Any]) -> list[str]:
    return [group for group in GROUPS if group in schema.__dataclass_fields__]
