"""A network as a case stores it."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec


@dataclass(frozen=True)
class Link:
    gb_per_s: float
    latency_us: float


@dataclass(frozen=True)
class Curve:
    """The measured times of one kind of collective in one shape of group, by rising size."""

    kind: str
    ranks: int
    nodes: int
    bytes: tuple[int, ...]
    ms: tuple[float, ...]

    def at(self, size_bytes: float) -> float:
        """Between the sizes in a straight line, and beyond them at the last bandwidth."""
        after = bisect.bisect_left(self.bytes, size_bytes)
        if after == len(self.bytes):
            return self.ms[-1] * size_bytes / self.bytes[-1]
        if after == 0:
            return self.ms[0]
        low, high = self.bytes[after - 1 : after + 1]
        share = (size_bytes - low) / (high - low)
        return (1 - share) * self.ms[after - 1] + share * self.ms[after]


@dataclass(frozen=True)
class Links:
    """`intra` joins the ranks of a node. `inter` is each rank's own port to other nodes.

    The fields after `curves` are the settings of those names.
    """

    intra: Link | None = None
    inter: Link | None = None
    curves: tuple[Curve, ...] = ()
    node_gb_per_s: float | None = None
    nvls_efficiency: float | None = None
    contention: float | None = None
    jitter: float | None = None
    gpu: str | None = None
    memory_gib: float | None = None


def links_of(emulation: Mapping[str, Any]) -> Links:
    return msgspec.convert(emulation["network"], Links)
