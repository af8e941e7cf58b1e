"""Messages between the leader and the others, through their store."""

import json
import zlib
from typing import Any

import torch.distributed as dist

from ..records.files import to_json
from .meeting import Meeting

# The store refuses values above 8 MiB.
PIECE_BYTES = 2**22


class Board:
    def __init__(self, meeting: Meeting) -> None:
        self._store = dist.PrefixStore(meeting.prefix, meeting.store)

    def put(self, key: str, value: Any) -> None:
        """The first byte counts the pieces that follow the first, which is set last."""
        data = zlib.compress(to_json(value).encode(), 1)
        first, *rest = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        for number, piece in enumerate(rest):
            self._store.set(f"{key}/{number}", piece)  # type: ignore[arg-type]
        self._store.set(key, bytes([len(rest)]) + first)  # type: ignore[arg-type]

    def has(self, *keys: str) -> bool:
        return self._store.check(list(keys))

    def get(self, key: str) -> Any:
        """Waits for it."""
        return self.get_all([key])[0]

    def get_all(self, keys: list[str]) -> list[Any]:
        values = []
        for key, first in zip(keys, self._store.multi_get(keys) if keys else (), strict=True):
            rest = (self._store.get(f"{key}/{number}") for number in range(first[0]))
            values.append(json.loads(zlib.decompress(b"".join([first[1:], *rest]))))
        return values

    def take(self, key: str) -> Any:
        value = self.get(key)
        self._store.delete_key(key)
        return value
