"""Notes which collectives a rank calls, so that ranks that disagree can be found."""

import math
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from .. import torch_internals
from ..display.text import abridged, plural
from ..parallel.mesh import World
from ..results.files import write_json
from ..workloads.base import WorkloadError
from .call_ring import CallRing

# For the others, ranks may well have buffers of different sizes.
_EQUAL_SIZES = ("all_reduce", "allreduce", "broadcast", "_allgather_base", "_reduce_scatter_base")


@contextmanager
def compared_across_ranks(file: Path, group: int, world: World) -> Iterator[Callable[[], None]]:
    """Logs FSDP's collectives. The function that it gives raises if the ranks' logs differ.

    Two ranks that reduce the gradients of different experts send buffers of the same size, so
    neither the back end nor the flight recorder sees anything wrong.
    """
    ring = CallRing(file, group)

    def compare() -> None:
        ring.add(b"the end of its step")
        logs = set(world.share((ring.group, ring.checksum)))
        if len(logs) > len(dict(logs)):
            raise WorkloadError("The ranks disagreed on FSDP's collectives in an earlier step.")

    with torch_internals.watched_fsdp(lambda kind, names: ring.add(_described(kind, names))):
        yield compare
    file.unlink()


@cache
def _described(kind: str, parameters: Sequence[str]) -> bytes:
    owners = [*dict.fromkeys(name.rpartition(".")[0] or name for name in parameters)]
    text = f"FSDP's {kind} for {abridged(owners, 4)}"[:180]
    # A weight and a bias of each named module go without saying.
    if len(text) < 180 and len(owners) <= 4 and len(parameters) == 2 * len(owners):
        return text.encode()
    checksum = zlib.crc32(" ".join(parameters).encode())
    return f"{text} ({plural(len(parameters), 'tensor')}, checksum {checksum:08x})".encode()


def serve_flight_recorder(pipe: Path, answer: Path) -> None:
    """Writes the flight recorder's calls when `pipe` is opened, even if the main thread hangs."""

    def serve() -> None:
        pipe.read_bytes()
        calls: dict[str, list[tuple[int, str]]] = {}
        for entry in torch_internals.flight_records():
            if not entry["is_p2p"]:
                backend = entry["profiling_name"].partition(":")[0]
                own = calls.setdefault(f"{backend} {entry['process_group'][0]}", [])
                own.append((entry["collective_seq_id"], _recorded(entry)))
        with suppress(OSError):
            write_json(answer, calls)

    os.mkfifo(pipe)
    threading.Thread(target=serve, name="flight recorder", daemon=True).start()


def _recorded(entry: dict[str, Any]) -> str:
    name = entry["profiling_name"].rpartition(":")[2]
    elements = sum(map(math.prod, entry["input_sizes"]))
    return f"{name} of {elements:,} elements" if name in _EQUAL_SIZES else name
