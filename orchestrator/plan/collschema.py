"""The settings of a collective benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..workloads.base import setting
from ..workloads.collectives.specs import CollectiveSpec
from .schema import Auto, Shared


@dataclass(frozen=True, kw_only=True)
class CollectiveConfig(Shared):
    collective: CollectiveSpec

    world_size: int | Auto = setting(
        "auto", "Ranks. auto: one for each GPU, and 2 on CPU or on a lone GPU.", minimum=1
    )
    oversubscribe: bool = setting(True, "Allow more ranks than GPUs, or on CPU than cores.")
    sizes: tuple[str, ...] | None = setting(
        None, "Bytes, such as [4096,64MiB]. null: 1 KiB to 1 GiB, on CPU to 16 MiB, in steps of 4x."
    )
    dtypes: tuple[Literal["bfloat16", "float16", "float32"], ...] | None = setting(
        None, "null: bfloat16 on a GPU, float32 on CPU."
    )
    warmup: int | Auto = setting("auto", "Untimed calls after the checked one. auto: 5.", minimum=0)
    steps: int | Auto = setting("auto", "Timed calls. auto: 20.", minimum=1, maximum=500)
