"""Passes the ranks' logs to rank 0 through a store, and so past the script's own collectives."""

from dataclasses import dataclass
from typing import Any

import msgspec
import torch.distributed as dist

from ...launch.pieces import from_pieces, in_pieces


@dataclass(frozen=True)
class RankStore:
    store: dist.Store
    rank: int
    size: int

    def put(self, name: str, value: Any) -> None:
        for key, piece in in_pieces(f"{name} {self.rank}", msgspec.msgpack.encode(value)):
            self.store.set(key, piece)  # type: ignore[arg-type]

    def all_have(self, name: str) -> bool:
        return self.store.check([f"{name} {rank}" for rank in range(self.size)])

    def get(self, name: str, rank: int, shape: Any) -> Any:
        """Waits for it."""
        first = self.store.get(key := f"{name} {rank}")
        return msgspec.msgpack.decode(from_pieces(key, first, self.store.get), type=shape)

    def get_all(self, name: str, shape: Any) -> list[Any]:
        return [self.get(name, rank, shape) for rank in range(self.size)]

    def barrier(self, name: str) -> None:
        self.put(name, None)
        self.store.wait([f"{name} {rank}" for rank in range(self.size)])
