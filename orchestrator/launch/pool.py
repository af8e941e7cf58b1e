"""Running workers, which are kept for as long as they fit the tasks, and their logs."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import msgspec

from ..measure.heartbeat import Stage
from ..results import folder
from ..results.files import write_json
from ..results.plan import CaseGroup
from ..results.records import Failure, Outcome
from ..settings.secrets import redacted, shell_secrets, variables_in
from .blame import RankState, StackDump, capture_stack, observe
from .mismatch import Calls, read_calls
from .monitor import Timeouts, Watched, watch
from .placement import Allocation
from .protocol import Message, Scratch, WorkerJob, WorkerSpec, passed_on

# Of one rank's output at a time. What a worker leaves beyond it at its end is cut from the front.
LOG_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class SiteNeeds:
    """What a run needs of every node."""

    cpu_only: bool = False
    # The names in torch that its cases call.
    functions: Sequence[str] = ()
    # The user's files as they were typed, and where relative paths start.
    files: Sequence[str] = ()
    home: str = "."


OpenSite = Callable[[SiteNeeds], AbstractContextManager["Site"]]

Work = Callable[[OpenSite], Outcome]


class Processes(Protocol):
    """Whatever started the ranks of this node."""

    def failure(self) -> str | None:
        """Why they will report nothing more, if that is so."""

    def finish(self) -> None:
        """Gives them the time to end by themselves."""

    def stop(self) -> None:
        """Returns when they are gone."""


class Workers(Watched, Protocol):
    """All ranks of one job."""

    @property
    def assignments(self) -> int: ...

    def send(self, groups: Sequence[CaseGroup]) -> None:
        """An assignment of no groups tells the workers to leave."""

    def messages(self) -> list[Message]:
        """What rank 0 has reported since the last call."""

    def take_logs(self) -> dict[int, bytes]:
        """What the ranks have printed since the last call."""

    def end(self, clean: bool) -> None:
        """With `clean`, they have been told to leave, and get the time for it."""


class Redactor:
    """Takes the secrets of this node's environment out of what its workers say."""

    def __init__(self) -> None:
        self._names = shell_secrets(os.environ)

    def expect(self, groups: Sequence[CaseGroup]) -> None:
        if groups and (needed := variables_in(passed_on(groups[0].case))):
            self._names |= shell_secrets(os.environ, needed)

    def text(self, text: str) -> str:
        return redacted(text, self._names)

    def log(self, log: bytes) -> bytes:
        return self.text(log.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class WorkerGroup:
    """The `Workers` that one torchrun has started.

    A failure while the temporary folder is full says nothing about the case, and ends the run.
    """

    def __init__(self, scratch: Scratch, ranks: Iterable[int], processes: Processes) -> None:
        self.assignments = 0
        self._scratch, self._processes = scratch, processes
        self._log_offsets = dict.fromkeys(ranks, 0)
        self._stream_offset = 0
        self._last_logs: dict[int, bytes] | None = None
        self._redactor = Redactor()

    def send(self, groups: Sequence[CaseGroup]) -> None:
        self.assignments += 1
        self._redactor.expect(groups)
        write_json(self._scratch.assignment(self.assignments), groups)

    def poll(self) -> list[RankState]:
        states = [self.current(self._observe(rank)) for rank in self._log_offsets]
        if any(not state.done and (state.raised or state.exit) for state in states):
            self._scratch.check_room()
        return states

    def stacks(self) -> dict[int, StackDump]:
        self._scratch.check_room()
        return {rank: capture_stack(self._scratch, rank) for rank in self._log_offsets}

    def collectives(self, ask_workers: bool) -> dict[int, Calls]:
        return read_calls(self._scratch, self._log_offsets, ask_workers)

    def launcher_failure(self) -> str | None:
        if (failure := self._processes.failure()) is not None:
            self._scratch.check_room()
        return failure

    def messages(self) -> list[Message]:
        with self._scratch.stream.open("rb") as stream:
            stream.seek(self._stream_offset)
            lines = stream.read().split(b"\n")[:-1]
        self._stream_offset += sum(len(line) + 1 for line in lines)
        return msgspec.convert(list(map(json.loads, lines)), list[Message])

    def take_logs(self) -> dict[int, bytes]:
        if self._last_logs is not None:
            logs, self._last_logs = self._last_logs, {}
            return logs
        return {rank: text for rank in self._log_offsets if (text := self._read_log(rank))}

    def end(self, clean: bool) -> None:
        try:
            if clean:
                self._processes.finish()
        finally:
            self._processes.stop()
            self._last_logs = {rank: self._rest_of_log(rank) for rank in self._log_offsets}
            shutil.rmtree(self._scratch.root, ignore_errors=True)

    def current(self, state: RankState) -> RankState:
        """A rank that is done with an earlier assignment has not started this one."""
        if state.done and state.reading.step != self.assignments:
            return replace(state, reading=replace(state.reading, stage=Stage.START_UP, step=0))
        return state

    def _observe(self, rank: int) -> RankState:
        state = observe(self._scratch, rank)
        if (raised := state.raised) is None:
            return state
        return replace(state, raised=replace(raised, text=self._redactor.text(raised.text)))

    def _read_log(self, rank: int, last: bool = False) -> bytes:
        try:
            with self._scratch.of_rank(rank, "log").open("rb") as log:
                log.seek(self._log_offsets[rank])
                text = log.read(LOG_CHUNK_BYTES)
        except FileNotFoundError:
            return b""
        # A secret that is cut in two would not be recognised.
        if len(text) == LOG_CHUNK_BYTES and not last:
            text = text[: text.rfind(b"\n") + 1] or text
        self._log_offsets[rank] += len(text)
        return text and self._redactor.log(text)

    def _rest_of_log(self, rank: int) -> bytes:
        log = self._scratch.of_rank(rank, "log")
        size = log.stat().st_size if log.exists() else 0
        cut = max(0, size - self._log_offsets[rank] - LOG_CHUNK_BYTES)
        self._log_offsets[rank] += cut
        return (b"\n[%d bytes left out]\n" % cut if cut else b"") + self._read_log(rank, last=True)


class Site(Protocol):
    """Where workers can be started: this machine, or the nodes of a job."""

    @property
    def allocation(self) -> Allocation: ...

    def start(self, job: WorkerJob) -> Workers: ...

    def own_log(self) -> bytes:
        """What the launcher itself has printed."""


# A scheduler signals every process of a job. Workers that go first have not failed.
SIGNAL_GRACE_S, SLURM_SIGNAL_GRACE_S = 0.5, 3.0

OnNews = Callable[[Sequence[RankState], Sequence[Message]], None]


class Pool:
    def __init__(self, site: Site, run: Path, logs: Path, home: str) -> None:
        # How often workers were started, and whether the last assignment reused running ones.
        self.starts, self.reused = 0, False
        self.folder = run.absolute()
        self._site, self._logs, self._home = site, logs, home
        self._workers: Workers | None = None
        self._spec: WorkerSpec | None = None
        self.redactor = Redactor()

    def prepare(self, spec: WorkerSpec) -> None:
        if spec != self._spec:
            self.end(clean=True)
        if self._workers is None:
            job = WorkerJob(spec, self._home, folder=str(self.folder))
            self._workers, self._spec = self._site.start(job), spec
            self.starts += 1

    def carry_out(
        self, spec: WorkerSpec, groups: Sequence[CaseGroup], timeouts: Timeouts, on_news: OnNews
    ) -> Failure | None:
        """After a failure the workers are gone. `on_news` gets their states and messages."""
        self.redactor.expect(groups)
        self.prepare(spec)
        workers, last = self._workers, list[RankState]()
        assert workers is not None
        self.reused = workers.assignments > 0

        def update(states: Sequence[RankState]) -> None:
            last[:] = states
            self._file(workers.take_logs())
            on_news(states, workers.messages())

        workers.send(groups)
        failure = watch(workers, timeouts, update)
        if failure is None:
            return None
        update(last.copy())
        self.end(clean=False)
        if failure.status == "crashed" or any(s.raised and s.raised.communication for s in last):
            time.sleep(SLURM_SIGNAL_GRACE_S if "SLURM_JOB_ID" in os.environ else SIGNAL_GRACE_S)
        self._file({rank: dump.encode() for rank, dump in failure.dumps.items()})
        culprits = last if failure.rank is None else [last[failure.rank]]
        if self.reused and any(state.reading.stage == Stage.START_UP for state in culprits):
            # They never got to this assignment, so it is not what failed.
            return self.carry_out(spec, groups, timeouts, on_news)
        return failure

    def end(self, clean: bool) -> None:
        workers, self._workers, self._spec = self._workers, None, None
        if workers is not None:
            try:
                if clean:
                    workers.send(())
                workers.end(clean)
            finally:
                self._file(workers.take_logs())

    def close(self, clean: bool) -> None:
        self.end(clean)
        if text := self._site.own_log():
            self._append(self._logs / "torchrun.log", self.redactor.log(text))

    def _file(self, logs: Mapping[int, bytes]) -> None:
        for rank, text in logs.items():
            self._append(folder.rank_log(self._logs, rank), text)

    def _append(self, log: Path, text: bytes) -> None:
        # A full disk may cost a log, but not the case. A log must not make a removed run's folder.
        with suppress(OSError):
            if self.folder.exists():
                log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                file.write(text)
