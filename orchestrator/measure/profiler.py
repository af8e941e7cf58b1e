"""profile=true: traces and memory snapshots, from steps that are not timed."""

import gzip
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from .. import torch_internals
from ..parallel.mesh import World
from ..results import folder
from ..results.case import Case
from ..results.records import Profile
from ..results.warnings import Notice, warning
from . import traces
from .exceptions import describe_exception
from .heartbeat import Heartbeat, Stage
from .loop import Loop

STEPS = 3


def trace(run: Callable[[], None], device: torch.device) -> bytes:
    """`run` must wait for the device before it returns."""
    with tracing(device) as data:
        run()
    return data[0]


@contextmanager
def tracing(device: torch.device) -> Iterator[list[bytes]]:
    """Afterwards the list holds the block's trace."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    data: list[bytes] = []
    with profile(activities=activities, acc_events=True) as profiler:
        yield data
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
        data.append(file.read_bytes())


def _parsed(ranks: Sequence[Any], heartbeat: Heartbeat) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each rank's host and trace. Merging those of a large job takes longer than a hang may."""
    for host, packed, _ in ranks:
        heartbeat.tick()
        yield host, traces.parse(gzip.decompress(packed))


def unwritten(error: OSError) -> Notice:
    return warning("profile_unwritten", f"The profile could not be written: {error.strerror}.")


class Profiler:
    """One rank's files for one case. Unless it is `active`, it does nothing."""

    def __init__(self, case: Case, root: Path | None, rank: int, device: torch.device) -> None:
        self.active = bool(case.profiled) and root is not None
        self._case, self._root, self._rank, self._device = case, root or Path(), rank, device
        self._has_memory = self.active and device.type == "cuda"

    def record_memory(self, on: bool) -> None:
        """Noting where each block was allocated takes time, so it is off while steps are timed."""
        if self._has_memory:
            torch_internals.record_memory_history(on)

    @contextmanager
    def until_out_of_memory(self) -> Iterator[None]:
        self.record_memory(True)
        try:
            yield
        except Exception as error:
            if self._has_memory and describe_exception(error).out_of_memory:
                with suppress(OSError):
                    snapshot = torch_internals.memory_snapshot()
                    self._save(folder.OUT_OF_MEMORY.format(self._rank), snapshot)
            raise
        finally:
            self.record_memory(False)

    def of_steps(
        self, loop: Loop, world: World, named_parts: Callable[[], AbstractContextManager[None]]
    ) -> Profile:
        """Rank 0 writes every rank's files. `named_parts` labels the parts of one step."""
        loop.heartbeat.enter(Stage.PROFILE)
        memory = self._memory_of(lambda: loop.run(Stage.PROFILE, 1))

        def steps() -> None:
            world.barrier()
            with record_function(traces.BARRIER):
                pass
            for number in range(1, STEPS + 1):
                loop.heartbeat.tick()
                with record_function(f"step {number}"), named_parts():
                    loop.step()
                loop.waits.take()
            world.synchronize()

        world.synchronize()
        data = trace(steps, self._device)
        ranks = world.gather((socket.gethostname(), gzip.compress(data, 3), memory))
        return self.of_ranks(data, memory, ranks, loop.heartbeat)

    def of_ranks(
        self, data: bytes, memory: bytes | None, ranks: Sequence[Any] | None, heartbeat: Heartbeat
    ) -> Profile:
        """From this rank's trace. Rank 0 also has each rank's host, packed trace and snapshot."""
        for rank, (_, packed, snapshot) in enumerate(ranks or ()):
            heartbeat.tick()
            self._save_both(f"rank{rank}", packed, snapshot)
        merged = folder.profile_of(self._case) / "merged.trace.json.gz"
        if ranks:
            traces.merge(_parsed(ranks, heartbeat), self._root / merged)
        return {**self._describe(f"rank{self._rank}", data, memory), "merged_trace": str(merged)}

    def of_calls(self, name: str, call: Callable[[], Any]) -> Profile:
        """A RankResult's `profile` for one variant of an operator."""

        def calls() -> None:
            for number in range(1, STEPS + 1):
                with record_function(f"call {number}"):
                    call()
            if self._device.type != "cpu":
                torch.accelerator.synchronize()

        memory, data = self._memory_of(call), trace(calls, self._device)
        self._save_both(stem := folder.file_stem(name), gzip.compress(data, 3), memory)
        return self._describe(stem, data, memory)

    def _memory_of(self, run: Callable[[], Any]) -> bytes | None:
        self.record_memory(True)
        run()
        return self.take_memory()

    def take_memory(self) -> bytes | None:
        """The snapshot of what `record_memory` has noted."""
        snapshot = torch_internals.memory_snapshot() if self._has_memory else None
        self.record_memory(False)
        return snapshot

    def _describe(self, stem: str, data: bytes, memory: bytes | None) -> Profile:
        place, events = folder.profile_of(self._case), traces.parse(data)["traceEvents"]
        return {
            **traces.top(events, STEPS, self._device.type == "cuda"),
            "trace": str(place / f"{stem}.trace.json.gz"),
            "memory_snapshot": str(place / f"{stem}.memory.pickle") if memory else None,
        }

    def _save_both(self, stem: str, packed: bytes, memory: bytes | None) -> None:
        self._save(f"{stem}.trace.json.gz", packed)
        if memory is not None:
            self._save(f"{stem}.memory.pickle", memory)

    def _save(self, name: str, data: bytes) -> None:
        place = self._root / folder.profile_of(self._case)
        place.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(data)
