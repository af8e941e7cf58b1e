"""The network that a forecast assumes."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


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
    """`intra` joins the ranks of a node. `inter` is each rank's own port to other nodes."""

    intra: Link | None = None
    inter: Link | None = None
    curves: tuple[Curve, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Links":
        intra, inter = (data[name] and Link(**data[name]) for name in ("intra", "inter"))
        curves = (
            Curve(**{**curve, "bytes": tuple(curve["bytes"]), "ms": tuple(curve["ms"])})
            for curve in data["curves"]
        )
        return cls(intra, inter, tuple(curves))
