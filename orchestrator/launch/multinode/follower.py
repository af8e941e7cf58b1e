"""A follower's side: it starts and ends its workers as told, and passes on what they show."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch.distributed as dist

from ...results.plan import CaseGroup
from ..blame import RankState
from ..monitor import POLL_S
from ..placement import RankPlacement
from ..pool import WorkerGroup
from ..protocol import Scratch, WorkerJob
from .local_ranks import Address, LocalRanks
from .rendezvous import Mailbox


class Follower:
    """It writes nothing outside its scratch folder, so the nodes need no shared file system."""

    def __init__(self, mailbox: Mailbox, number: int, scratch: Scratch, address: Address) -> None:
        self._mailbox, self._number = mailbox, number
        self._scratch, self._address = scratch, address
        self._workers: WorkerGroup | None = None
        self._states: list[RankState] = []
        self._log_chunks = 0

    def follow(self) -> dict[str, Any]:
        """Returns the leader's last command."""
        try:
            for count in itertools.count(1):
                while not self._mailbox.has(f"command {count}"):
                    self._report()
                    time.sleep(POLL_S)
                command = self._mailbox.get(f"command {count}")
                if command["do"] == "leave":
                    return command
                if (reply := self._obey(command)) is not None:
                    self._mailbox.put(f"reply {count} {self._number}", reply)
            raise AssertionError("unreachable")
        finally:
            if self._workers is not None:
                self._workers.end(clean=False)

    def _obey(self, command: dict[str, Any]) -> Any:
        """None where no reply is due."""
        if command["do"] == "start" and (own := command["placements"].get(str(self._number))):
            placements = msgspec.convert(own, list[RankPlacement])
            job = msgspec.convert(command["job"], WorkerJob)
            local = LocalRanks(self._scratch, job, placements, self._address)
            self._workers = WorkerGroup(local.scratch, local.ranks, local)
            self._report()
            return True
        if self._workers is None:
            return None
        if command["do"] == "stacks":
            return self._workers.stacks()
        if command["do"] == "send":
            self._workers.send(msgspec.convert(command["groups"], list[CaseGroup]))
            return None
        self._workers.end(command["clean"])
        self._publish(self._states, self._workers.take_logs())
        self._workers = None
        return True

    def _report(self) -> None:
        if self._workers is not None:
            self._workers.launcher_failure()
            self._publish(self._workers.poll(), self._workers.take_logs())

    def _publish(self, states: list[RankState], logs: dict[int, bytes]) -> None:
        if logs:
            chunk = {rank: text.decode("latin-1") for rank, text in logs.items()}
            self._mailbox.put(f"logs {self._number} {self._log_chunks}", chunk)
            self._log_chunks += 1
        if logs or states != self._states:
            report = {"states": states, "log_chunks": self._log_chunks}
            self._mailbox.put(f"report {self._number}", report)
            self._states = states


@contextmanager
def beating(mailbox: Mailbox, number: int) -> Iterator[None]:
    """Shows that this process lives, and at the end that it has left."""
    leaving = threading.Event()

    def beat() -> None:
        with suppress(dist.DistError):
            for count in itertools.count(1):
                if leaving.wait(1.0):
                    return mailbox.put(f"beat {number}", None)
                mailbox.put(f"beat {number}", count)

    mailbox.put(f"beat {number}", 0)
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(5.0)
