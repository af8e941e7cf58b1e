"""Running workers, which take one order after the other."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ..plan.seating import Allocation
from ..records.files import write_json
from ..records.group import Group
from .beacon import Stage
from .scratch import Job, Scratch
from .state import RankState, Stack, capture_stack, observe

# Of one rank's output at a time. What a worker leaves beyond it at its end is cut from the front.
LOG_CHUNK_BYTES = 2**18


class Processes(Protocol):
    """Whatever started the keepers of this node."""

    def fault(self) -> str | None:
        """Why they will report nothing more, if that is so."""

    def finish(self) -> None:
        """Gives them the time to end by themselves."""

    def stop(self) -> None:
        """Returns when they are gone."""


class Crew:
    """The workers of one job that are this process's to look after."""

    def __init__(self, scratch: Scratch, ranks: Iterable[int], processes: Processes) -> None:
        self.orders = 0
        self._scratch, self._processes = scratch, processes
        self._log_offsets = dict.fromkeys(ranks, 0)
        self._stream_offset = 0
        self._last_logs: dict[int, bytes] | None = None

    def send(self, groups: Sequence[Group]) -> None:
        """An order of no groups tells the workers to leave."""
        self.orders += 1
        write_json(self._scratch.order(self.orders), groups)

    def poll(self) -> list[RankState]:
        return [self._current(observe(self._scratch, rank)) for rank in self._log_offsets]

    def stacks(self) -> dict[int, Stack]:
        return {rank: capture_stack(self._scratch, rank) for rank in self._log_offsets}

    def launcher_fault(self) -> str | None:
        return self._processes.fault()

    def messages(self) -> list[dict[str, Any]]:
        """What rank 0 has reported since the last call."""
        with self._scratch.stream.open("rb") as stream:
            stream.seek(self._stream_offset)
            lines = stream.read().split(b"\n")[:-1]
        self._stream_offset += sum(len(line) + 1 for line in lines)
        return list(map(json.loads, lines))

    def take_logs(self) -> dict[int, bytes]:
        """What the ranks have printed since the last call."""
        if self._last_logs is not None:
            logs, self._last_logs = self._last_logs, {}
            return logs
        return {rank: text for rank in self._log_offsets if (text := self._read_log(rank))}

    def end(self, clean: bool) -> None:
        """With `clean`, they have been told to leave, and get the time for it."""
        try:
            if clean:
                self._processes.finish()
        finally:
            self._processes.stop()
            self._last_logs = {rank: self._rest_of_log(rank) for rank in self._log_offsets}
            shutil.rmtree(self._scratch.root, ignore_errors=True)

    def _current(self, state: RankState) -> RankState:
        """A rank that is done with an earlier order has not started this one."""
        if state.done and state.reading.step != self.orders:
            return replace(state, reading=replace(state.reading, stage=Stage.START_UP, step=0))
        return state

    def _read_log(self, rank: int) -> bytes:
        try:
            with self._scratch.log(rank).open("rb") as log:
                log.seek(self._log_offsets[rank])
                text = log.read(LOG_CHUNK_BYTES)
        except FileNotFoundError:
            return b""
        self._log_offsets[rank] += len(text)
        return text

    def _rest_of_log(self, rank: int) -> bytes:
        log = self._scratch.log(rank)
        size = log.stat().st_size if log.exists() else 0
        cut = max(0, size - self._log_offsets[rank] - LOG_CHUNK_BYTES)
        self._log_offsets[rank] += cut
        return (b"\n[%d bytes left out]\n" % cut if cut else b"") + self._read_log(rank)


class Site(Protocol):
    """Where workers can be started: this machine, or the nodes of a job."""

    @property
    def allocation(self) -> Allocation: ...

    def start(self, job: Job) -> Crew: ...

    def own_log(self) -> bytes:
        """What the launcher itself has printed."""
