"""profile=true: traces and memory snapshots, from steps that are not timed."""

from __future__ import annotations

import gzip
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ..analysis import traces
from ..launch.beacon import Stage
from ..launch.raised import describe_exception
from ..records import folder
from ..records.case import Case
from ..records.result import RankResult
from ..runtime import internals

# An operator's worker imports this too, and should not load the strategies and executors.
if TYPE_CHECKING:
    from ..runtime.phases import Part, Passes
    from ..runtime.world import World
    from .loop import Loop

STEPS = 3


def trace(run: Callable[[], None], device: torch.device) -> bytes:
    """`run` must wait for the device before it returns."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities, acc_events=True) as profiler:
        run()
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(str(file := Path(scratch, "trace.json")))
        return file.read_bytes()


def unwritten(error: OSError) -> str:
    return f"The profile could not be written: {error.strerror}."


class Profiler:
    """One rank's files for one case. Unless it is `active`, it does nothing."""

    def __init__(self, case: Case, root: Path | None, rank: int, device: torch.device) -> None:
        self.active = bool(case.profiled) and root is not None
        self._case, self._root, self._rank, self._device = case, root or Path(), rank, device
        self._has_memory = self.active and device.type == "cuda"

    def record_memory(self, on: bool) -> None:
        """Noting where each block was allocated takes time, so it is off while steps are timed."""
        if self._has_memory:
            internals.record_memory_history(on)

    @contextmanager
    def until_out_of_memory(self) -> Iterator[None]:
        self.record_memory(True)
        try:
            yield
        except Exception as error:
            if self._has_memory and describe_exception(error).out_of_memory:
                with suppress(OSError):
                    self._save(folder.out_of_memory_file(self._rank), internals.memory_snapshot())
            raise
        finally:
            self.record_memory(False)

    def added_to(self, result: RankResult, loop: Loop, passes: Passes, world: World) -> RankResult:
        """A full disk costs the profile, and not the figures."""
        try:
            return replace(result, profile=self._of_steps(loop, passes, world))
        except OSError as error:
            return replace(result, warnings=[*result.warnings, unwritten(error)])

    def _of_steps(self, loop: Loop, passes: Passes, world: World) -> dict[str, Any]:
        """Rank 0 writes every rank's files."""
        loop.beacon.enter(Stage.PROFILE)
        memory = self._memory_of(lambda: loop.run(Stage.PROFILE, 1))

        def steps() -> None:
            world.barrier()
            with record_function(traces.MEETING):
                pass
            for number in range(1, STEPS + 1):
                loop.beacon.tick()
                with record_function(f"step {number}"), _named_parts(passes):
                    if loop.step.prepare is not None:
                        loop.step.prepare()
                    loop.step.run()
                loop.waits.take()
            world.synchronize()

        world.synchronize()
        data = trace(steps, self._device)
        ranks = world.gather((socket.gethostname(), gzip.compress(data, 3), memory))
        for rank, (_, packed, snapshot) in enumerate(ranks or ()):
            loop.beacon.tick()
            self._save_both(f"rank{rank}", packed, snapshot)
        merged = folder.profile_of(self._case) / "merged.trace.json.gz"
        if ranks:
            parsed = ((host, traces.parse(gzip.decompress(packed))) for host, packed, _ in ranks)
            traces.merge(parsed, self._root / merged)
        return self._describe(f"rank{self._rank}", data, memory) | {"merged_trace": str(merged)}

    def of_calls(self, name: str, call: Callable[[], Any]) -> dict[str, Any]:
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
        snapshot = internals.memory_snapshot() if self._has_memory else None
        self.record_memory(False)
        return snapshot

    def _describe(self, stem: str, data: bytes, memory: bytes | None) -> dict[str, Any]:
        place, events = folder.profile_of(self._case), traces.parse(data)["traceEvents"]
        return traces.top(events, STEPS, self._device.type == "cuda") | {
            "trace": str(place / f"{stem}.trace.json.gz"),
            "memory_snapshot": memory and str(place / f"{stem}.memory.pickle"),
        }

    def _save_both(self, stem: str, packed: bytes, memory: bytes | None) -> None:
        self._save(f"{stem}.trace.json.gz", packed)
        if memory is not None:
            self._save(f"{stem}.memory.pickle", memory)

    def _save(self, name: str, data: bytes) -> None:
        place = self._root / folder.profile_of(self._case)
        place.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(data)


@contextmanager
def _named_parts(passes: Passes) -> Iterator[None]:
    with ExitStack() as current:

        def enter(part: Part) -> None:
            current.close()
            if part not in ("gradients", "other"):
                current.enter_context(record_function(part))

        passes.observers.append(enter)
        yield
        passes.observers.remove(enter)
