"""How the ranks of a case are arranged."""

import math
from dataclasses import astuple, dataclass, fields

from .case import Case


@dataclass(frozen=True)
class Layout:
    """The degrees, outermost first: neighbouring ranks differ in `tensor`."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, case: Case) -> "Layout":
        if case.strategy_args.keys() >= set(DEGREES):
            return cls(*(case.strategy_args[name] for name in DEGREES))
        if case.strategy == "ddp":
            return cls(replicate=case.world_size)
        return cls(shard=case.world_size)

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
