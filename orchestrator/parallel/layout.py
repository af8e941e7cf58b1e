"""How the ranks of a case are arranged."""

import math
from dataclasses import dataclass

DEGREES = ("pipeline", "replicate", "shard", "context", "tensor")


@dataclass(frozen=True)
class Layout:
    """The degrees, outermost first: neighbouring ranks differ in `tensor`.

    `expert` adds no ranks. So many neighbours among the `sharers` divide the experts.
    """

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    expert: int = 1

    @property
    def size(self) -> int:
        return math.prod(getattr(self, name) for name in DEGREES)

    @property
    def sharers(self) -> int:
        """The ranks that together hold one copy of a stage's weights."""
        return self.shard * self.context * self.tensor

    @property
    def data(self) -> int:
        """The number of different shares of the global batch."""
        return self.replicate * self.shard

    def data_rank(self, rank: int) -> int:
        return rank // (self.context * self.tensor) % self.data

    def context_rank(self, rank: int) -> int:
        return rank // self.tensor % self.context

    def stage(self, rank: int) -> int:
        return rank // (self.size // self.pipeline)

    def __str__(self) -> str:
        named = (f"{name} {degree}" for name in DEGREES if (degree := getattr(self, name)) > 1)
        return (" x ".join(named) or "1 rank") + f" with expert {self.expert}" * (self.expert > 1)
