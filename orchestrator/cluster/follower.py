"""A follower's side: it starts and ends its workers as told, and passes on what they show."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from ..launch.crew import Crew
from ..launch.scratch import Job, Scratch
from ..launch.state import RankState
from ..launch.watch import POLL_S
from ..plan.seating import Seat
from ..records.group import Group
from .board import Board
from .keepers import Address, Keepers


class Follower:
    """It writes nothing outside its scratch folder, so the nodes need no shared file system."""

    def __init__(self, board: Board, number: int, scratch: Scratch, address: Address) -> None:
        self._board, self._number, self._scratch, self._address = board, number, scratch, address
        self._crew: Crew | None = None
        self._states: list[RankState] = []
        self._parcels = 0

    def follow(self) -> dict[str, Any]:
        """Returns the leader's last word."""
        try:
            for count in itertools.count(1):
                while not self._board.has(f"command {count}"):
                    self._report()
                    time.sleep(POLL_S)
                command = self._board.get(f"command {count}")
                if command["do"] == "leave":
                    return command
                if (reply := self._obey(command)) is not None:
                    self._board.put(f"reply {count} {self._number}", reply)
            raise AssertionError("unreachable")
        finally:
            if self._crew is not None:
                self._crew.end(clean=False)

    def _obey(self, command: dict[str, Any]) -> Any:
        """None where no reply is due."""
        if command["do"] == "start" and (own := command["seats"].get(str(self._number))):
            seats = [Seat(**seat) for seat in own]
            keepers = Keepers(self._scratch, Job.from_json(command["job"]), seats, self._address)
            self._crew = Crew(keepers.scratch, [seat.rank for seat in seats], keepers)
            self._report()
            return True
        if self._crew is None:
            return None
        if command["do"] == "stacks":
            return self._crew.stacks()
        if command["do"] == "send":
            self._crew.send(list(map(Group.from_json, command["groups"])))
            return None
        self._crew.end(command["clean"])
        self._publish(self._states, self._crew.take_logs())
        self._crew = None
        return True

    def _report(self) -> None:
        if self._crew is not None:
            self._crew.launcher_fault()
            self._publish(self._crew.poll(), self._crew.take_logs())

    def _publish(self, states: list[RankState], logs: dict[int, bytes]) -> None:
        if logs:
            parcel = {rank: text.decode("latin-1") for rank, text in logs.items()}
            self._board.put(f"logs {self._number} {self._parcels}", parcel)
            self._parcels += 1
        if logs or states != self._states:
            self._board.put(f"report {self._number}", {"states": states, "parcels": self._parcels})
            self._states = states


@contextmanager
def beating(board: Board, number: int) -> Iterator[None]:
    """Shows that this process lives, and at the end that it has left."""
    leaving = threading.Event()

    def beat() -> None:
        with suppress(dist.DistError):
            for count in itertools.count(1):
                if leaving.wait(1.0):
                    return board.put(f"beat {number}", None)
                board.put(f"beat {number}", count)

    board.put(f"beat {number}", 0)
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(5.0)
