"""Values of any size in a c10d store, which refuses those above 8 MiB."""

import zlib
from collections.abc import Callable, Iterator

PIECE_BYTES = 2**22


def in_pieces(key: str, data: bytes) -> Iterator[tuple[str, bytes]]:
    """What to set, in order. `key` itself comes last, and its first byte counts the others."""
    data = zlib.compress(data, 1)
    first, *rest = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
    for number, piece in enumerate(rest):
        yield f"{key}/{number}", piece
    yield key, bytes([len(rest)]) + first


def from_pieces(key: str, first: bytes, get: Callable[[str], bytes]) -> bytes:
    rest = (get(f"{key}/{number}") for number in range(first[0]))
    return zlib.decompress(b"".join([first[1:], *rest]))
