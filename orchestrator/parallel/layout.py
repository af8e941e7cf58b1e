"""How the ranks of a case are arranged."""

import math
from dataclasses import astuple, dataclass, fields


@dataclass(frozen=True)
class Layout:
    """The degrees, outermost first: neighbouring ranks differ in `tensor`."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @property
    def size(self) -> int:
        return math.prod(astuple(self))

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
        named = (f"{name} {degree}" for name, degree in vars(self).items() if degree > 1)
        return " x ".join(named) or "1 rank"


DEGREES = tuple(field.name for field in fields(Layout))
