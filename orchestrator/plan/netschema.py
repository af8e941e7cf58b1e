"""The settings of the network that a forecast assumes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..workloads.base import setting


@dataclass(frozen=True, kw_only=True)
class Network:
    name: Literal["custom"] = setting("custom", "The network.")
    results: str | None = setting(None, "The results of +suite=preflight, or of collectives.")
    ranks_per_node: int | None = setting(None, "null: as in `results`, or else 8.", minimum=1)
    intra_gb_per_s: float | None = setting(None, "Bus bandwidth within a node.", above=0)
    intra_latency_us: float | None = setting(None, "Of one hop within a node.", minimum=0)
    inter_gb_per_s: float | None = setting(
        None, "What each GPU can send to another node: 50 for a 400 Gb/s port.", above=0
    )
    inter_latency_us: float | None = setting(None, "Of one hop between nodes.", minimum=0)
