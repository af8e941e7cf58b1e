"""The leader's side: it plans, watches and records as the supervisor of one machine does."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from ...results.plan import CaseGroup
from ..blame import RankState, StackDump
from ..placement import Allocation
from ..pool import WorkerGroup
from ..protocol import Scratch, WorkerJob
from .local_ranks import Address, LocalRanks
from .rendezvous import Mailbox

# Each follower gives a sign of life every second, from a thread that does nothing else.
LOST_S = 30.0


@dataclass
class Followers:
    """Commands are numbered, and every follower reads all of them. `hosts` has their names."""

    mailbox: Mailbox
    hosts: dict[int, str]
    commands: int = 0
    lost: bool = False
    _beats: dict[int, tuple[int, float]] = field(default_factory=dict)
    _logs_taken: dict[int, int] = field(default_factory=dict)
    _checked_at: float = 0.0

    def command(self, **message: Any) -> None:
        self.commands += 1
        self.mailbox.put(f"command {self.commands}", message)

    def ask(self, whom: Collection[int], **message: Any) -> list[Any]:
        self.command(**message)
        keys = [f"reply {self.commands} {number}" for number in whom]
        while keys and not self.mailbox.has(*keys):
            self.check()
            time.sleep(0.02)
        return list(map(self.mailbox.take, keys))

    def check(self) -> None:
        """Raises ConnectionError for a follower that is gone. Its case has then not failed."""
        now = time.monotonic()
        if now - self._checked_at < 1.0:
            return
        self._checked_at = now
        beats = self.mailbox.get_all([f"beat {number}" for number in self.hosts])
        for number, beat in zip(self.hosts, beats, strict=True):
            last, since = self._beats.get(number, (None, now))
            self._beats[number] = beat, since if beat == last else now
            if beat is None or (beat == last and now - since > LOST_S):
                self.lost = True
                how = "was stopped" if beat is None else f"has been silent for {LOST_S:g} s"
                cause = f"The process on {self.hosts[number]} {how}."
                raise ConnectionError(f"{cause} `resume` continues this run.")

    def take_logs(self, number: int, count: int) -> list[dict[str, str]]:
        """The chunks of output that a follower has sent, of `count` in all."""
        taken, self._logs_taken[number] = self._logs_taken.get(number, 0), count
        return [self.mailbox.take(f"logs {number} {index}") for index in range(taken, count)]


@dataclass(frozen=True)
class ClusterSite:
    allocation: Allocation
    followers: Followers
    # The follower's number for each member of the allocation; 0 is the leader itself.
    numbers: Sequence[int]
    scratch: Scratch
    address: Address
    prefix: str

    def start(self, job: WorkerJob) -> WorkerGroup:
        placements = self.allocation.place(job.spec.device == "cuda", job.spec.world_size)
        job = replace(job, store_prefix=f"{self.prefix}/workers {self.followers.commands}")
        by_process: dict[int, list[Any]] = {}
        for placement in placements:
            by_process.setdefault(self.numbers[placement.member], []).append(placement)
        own = by_process.pop(0)
        theirs = {str(number): placements for number, placements in by_process.items()}
        self.followers.ask(by_process, do="start", job=job, placements=theirs)
        local = LocalRanks(self.scratch, job, own, self.address)
        return MultiNodeWorkers(local, self.followers, list(by_process))

    def own_log(self) -> bytes:
        return b""


class MultiNodeWorkers(WorkerGroup):
    """The leader's own workers, and through the followers all others."""

    def __init__(self, local: LocalRanks, followers: Followers, busy: Sequence[int]) -> None:
        super().__init__(local.scratch, local.ranks, local)
        self._followers, self._busy = followers, busy
        self._log_chunks: list[dict[str, str]] = []

    def send(self, groups: Sequence[CaseGroup]) -> None:
        super().send(groups)
        if self._busy:
            self._followers.command(do="send", groups=groups)

    def poll(self) -> list[RankState]:
        self._followers.check()
        states = [msgspec.convert(data, RankState) for r in self._reports() for data in r["states"]]
        return [*super().poll(), *map(self._current, states)]

    def stacks(self) -> dict[int, StackDump]:
        replies = self._followers.ask(self._busy, do="stacks")
        theirs = {int(rank): StackDump(**data) for reply in replies for rank, data in reply.items()}
        return super().stacks() | theirs

    def take_logs(self) -> dict[int, bytes]:
        logs, chunks, self._log_chunks = super().take_logs(), self._log_chunks, []
        for rank, text in (item for chunk in chunks for item in chunk.items()):
            logs[int(rank)] = logs.get(int(rank), b"") + text.encode("latin-1")
        return logs

    def end(self, clean: bool) -> None:
        try:
            if not self._followers.lost:
                self._followers.ask(self._busy, do="end", clean=clean)
                self._reports()
        finally:
            super().end(clean)

    def _reports(self) -> list[Any]:
        reports = self._followers.mailbox.get_all([f"report {number}" for number in self._busy])
        for number, report in zip(self._busy, reports, strict=True):
            self._log_chunks += self._followers.take_logs(number, report["log_chunks"])
        return reports
