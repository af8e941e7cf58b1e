"""A rank's latest collectives, in a mapped file that outlives a crash."""

import mmap
import struct
import zlib
from pathlib import Path

# A call's number, the lowest rank of its group, and its description.
_SLOT, SLOTS = struct.Struct("qq240s"), 1024


class CallRing:
    """`checksum` covers all calls, also those that the ring no longer holds."""

    def __init__(self, path: Path, group: int) -> None:
        self.group, self.checksum, self._count = group, 0, 0
        path.unlink(missing_ok=True)
        path.write_bytes(bytes(_SLOT.size * SLOTS))
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)

    def add(self, call: bytes) -> None:
        self._count += 1
        self.checksum, at = zlib.crc32(call, self.checksum), self._count % SLOTS * _SLOT.size
        _SLOT.pack_into(self._memory, at, self._count, self.group, call)


def read_ring(path: Path) -> dict[str, list[tuple[int, str]]]:
    """The numbered calls, under the name of their group."""
    try:
        slots = [slot for slot in _SLOT.iter_unpack(path.read_bytes()) if slot[0]]
    except (FileNotFoundError, struct.error):
        return {}
    calls = [(number, text.rstrip(b"\0").decode(errors="replace")) for number, _, text in slots]
    return {f"FSDP from rank {slots[0][1]}": calls} if slots else {}
