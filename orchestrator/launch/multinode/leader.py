"""The leader's side: it plans, watches and records as the supervisor of one machine does."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...display.text import abridged
from ...results.plan import CaseGroup
from ...results.stats import grouped
from ..blame import RankState, StackDump
from ..mismatch import Calls
from ..placement import Allocation
from ..pool import WorkerGroup, Workers
from ..protocol import Message, Rendezvous, WorkerJob
from ..torchrun import LocalSite
from .messages import Assign, DumpStacks, End, Leave, ListCollectives, NodeReport, Order, Start
from .store import LOST_S, Mailbox

PARTING_S = 10.0


@dataclass
class Followers:
    """Orders are numbered, and every follower reads all of them. `hosts` has their names."""

    mailbox: Mailbox
    hosts: dict[int, str] = field(default_factory=dict)
    orders: int = 0
    lost: set[int] = field(default_factory=set)
    # Each follower's last beat, and for how many checks it has not changed.
    _beats: dict[int, tuple[int | str, int]] = field(default_factory=dict)
    _logs_taken: dict[int, int] = field(default_factory=dict)
    _checked_at: float = 0.0

    def tell(self, order: Order) -> None:
        self.orders += 1
        self.mailbox.put(f"order {self.orders}", order)

    def replies(self, whom: Collection[int], shape: Any) -> list[Any]:
        """To the last order."""
        keys = [f"reply {self.orders} {number}" for number in whom]
        while keys and not self.mailbox.has(*keys):
            self.check()
            time.sleep(0.02)
        return self.mailbox.take_all(keys, shape)

    def check(self) -> None:
        """Raises ConnectionError for a follower that is gone. Its case has then not failed."""
        if time.monotonic() - self._checked_at < 1.0:
            return
        self._checked_at, causes = time.monotonic(), dict[int, str]()
        for number, beat in self._read_beats().items():
            last, same = self._beats.get(number, (None, 0))
            self._beats[number] = beat, same + 1 if beat == last else 0
            if isinstance(beat, str):
                causes[number] = beat
            elif beat == last and same >= LOST_S:
                causes[number] = f"has been silent for {LOST_S:g} s"
        if causes:
            # Those that were cut off a moment later will not answer either.
            self.lost |= {*causes, *(n for n, own in self._beats.items() if own[1] > LOST_S - 5)}
            number = min(causes)
            others = [self.hosts[own] for own in sorted(self.lost - {number})]
            also = f" Also lost: {abridged(others, 8)}." if others else ""
            cause = f"The process on {self.hosts[number]} {causes[number]}.{also}"
            raise ConnectionError(f"{cause} `resume` continues this run.")

    def take_logs(self, number: int, count: int) -> list[dict[str, str]]:
        """The chunks of output that a follower has sent, of `count` in all."""
        taken, self._logs_taken[number] = self._logs_taken.get(number, 0), count
        return self.mailbox.take_all([f"logs {number} {n}" for n in range(taken, count)], Any)

    def dismiss(self, last: Leave) -> None:
        """The leader leaves last, since the store may live in its process."""
        self.tell(last)
        deadline = time.monotonic() + PARTING_S
        while time.monotonic() < deadline and any(
            isinstance(beat, int)
            for own, beat in self._read_beats().items()
            if own not in self.lost
        ):
            time.sleep(0.05)

    def _read_beats(self) -> dict[int, int | str]:
        """A count, or once a follower has left, the reason."""
        beats = self.mailbox.get_all([f"beat {number}" for number in self.hosts], int | str)
        return dict(zip(self.hosts, beats, strict=True))


@dataclass(frozen=True)
class ClusterSite:
    allocation: Allocation
    local: LocalSite
    followers: Followers
    # The follower's number for each member of the allocation; 0 is the leader itself.
    numbers: Sequence[int]
    store_at: str
    _logs: list[bytes] = field(default_factory=list)

    def start(self, job: WorkerJob) -> Workers:
        placements = self.allocation.place(job.spec.device == "cuda", job.spec.world_size)
        own, *others = grouped(placements, lambda placement: placement.member).values()
        if not others:
            return self.local.launch(replace(job, placements=own))
        mailbox, busy = self.followers.mailbox, list(self.numbers[1 : len(others) + 1])
        name = f"{mailbox.prefix}-workers-{self.followers.orders}"
        job = replace(job, rendezvous=Rendezvous(self.store_at, mailbox.port, name, len(busy) + 1))
        for number, theirs in zip(busy, others, strict=True):
            mailbox.put(f"job {number}", replace(job, placements=theirs))
        self.followers.tell(Start(busy))
        self.followers.replies(busy, bool)
        several = placements[0].node != placements[-1].node
        hosts = [self.allocation.members[p.member].machine.host for p in placements if several]
        workers = self.local.launch(replace(job, placements=own))
        return MultiNodeWorkers(workers, self.followers, busy, hosts, self._logs)

    def own_log(self) -> bytes:
        return b"".join([self.local.own_log(), *self._logs])


@dataclass
class MultiNodeWorkers:
    """The leader's own workers, and through the followers all others."""

    _own: WorkerGroup
    _followers: Followers
    _busy: Sequence[int]
    # Each rank's, if they are on several nodes.
    _hosts: Sequence[str]
    _torchrun_logs: list[bytes]
    _log_chunks: list[dict[str, str]] = field(default_factory=list)
    _reports: Sequence[NodeReport] = ()

    @property
    def assignments(self) -> int:
        return self._own.assignments

    def send(self, groups: Sequence[CaseGroup]) -> None:
        self._own.send(groups)
        self._followers.tell(Assign(list(groups)))

    def poll(self) -> list[RankState]:
        self._followers.check()
        self._read_reports()
        theirs = (self._own.current(state) for report in self._reports for state in report.states)
        states = [*self._own.poll(), *theirs]
        return [replace(s, host=self._hosts[s.rank]) for s in states] if self._hosts else states

    def launcher_failure(self) -> str | None:
        failures = (report.launcher_failure for report in self._reports)
        return self._own.launcher_failure() or next(filter(None, failures), None)

    def stacks(self) -> dict[int, StackDump]:
        self._followers.tell(DumpStacks())
        return self._own.stacks() | self._by_rank(StackDump)

    def collectives(self, ask_workers: bool) -> dict[int, Calls]:
        self._followers.tell(ListCollectives(ask_workers))
        return self._own.collectives(ask_workers) | self._by_rank(Calls)

    def messages(self) -> list[Message]:
        return self._own.messages()

    def take_logs(self) -> dict[int, bytes]:
        logs, chunks, self._log_chunks = self._own.take_logs(), self._log_chunks, []
        for rank, text in (item for chunk in chunks for item in chunk.items()):
            logs[int(rank)] = logs.get(int(rank), b"") + text.encode("latin-1")
        return logs

    def end(self, clean: bool) -> None:
        try:
            self._followers.tell(End(clean))
        finally:
            self._own.end(clean)
        if not self._followers.lost:
            for number, text in zip(
                self._busy, self._followers.replies(self._busy, str), strict=True
            ):
                title = f"==== torchrun on {self._followers.hosts[number]}\n"
                self._torchrun_logs += [(title + text).encode()] if text else []
            self._read_reports()

    def _by_rank(self, shape: Any) -> dict[int, Any]:
        replies = self._followers.replies(self._busy, list[tuple[int, shape]])
        return dict(item for reply in replies for item in reply)

    def _read_reports(self) -> None:
        keys = [f"report {number}" for number in self._busy]
        self._reports = self._followers.mailbox.get_all(keys, NodeReport)
        for number, report in zip(self._busy, self._reports, strict=True):
            self._log_chunks += self._followers.take_logs(number, report.log_chunks)
