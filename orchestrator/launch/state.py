"""What can be known about a rank from outside it."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from ..records.files import read_json
from .beacon import Reading, Stage, read_beacon
from .scratch import Scratch

STACK_SIGNAL = signal.SIGUSR2
STACK_WAIT_S = 2.0


@dataclass(frozen=True)
class Raised:
    """An exception in a worker. `communication` means that another rank may be the cause."""

    text: str
    place: str | None
    out_of_memory: bool
    communication: bool


@dataclass(frozen=True)
class Exit:
    code: int
    oom_killed: bool = False


@dataclass(frozen=True)
class RankState:
    rank: int
    reading: Reading = field(default_factory=Reading)
    raised: Raised | None = None
    exit: Exit | None = None

    @property
    def done(self) -> bool:
        return self.reading.stage == Stage.DONE

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RankState":
        return cls(
            rank=data["rank"],
            reading=Reading(**data["reading"]),
            raised=data["raised"] and Raised(**data["raised"]),
            exit=data["exit"] and Exit(**data["exit"]),
        )


@dataclass(frozen=True)
class Stack:
    """The innermost-first frames of a rank's main thread, and the dump of all its threads."""

    frames: Sequence[str] = ()
    dump: str = ""
    stopped: bool = False


def observe(scratch: Scratch, rank: int) -> RankState:
    # In this order, a rank seen to have exited is seen with everything that it wrote before.
    ended = read_json(scratch.exit(rank))
    raised = read_json(scratch.error(rank))
    return RankState(
        rank=rank,
        reading=read_beacon(scratch.beacon(rank)),
        raised=raised and Raised(**raised),
        exit=ended and Exit(**ended),
    )


def capture_stack(scratch: Scratch, rank: int) -> Stack:
    """Asks a worker on this node where it is. It can answer even from inside a C call."""
    state, path = observe(scratch, rank), scratch.stack(rank)
    if state.exit is not None or not state.reading.pid:
        return Stack()
    with suppress(psutil.Error, OSError):
        if psutil.Process(state.reading.pid).status() == psutil.STATUS_STOPPED:
            return Stack(stopped=True)
        os.kill(state.reading.pid, STACK_SIGNAL)
        deadline, size = time.monotonic() + STACK_WAIT_S, 0
        while time.monotonic() < deadline and (size == 0 or path.stat().st_size != size):
            size = path.stat().st_size
            time.sleep(0.02)
        dump = path.read_text(errors="replace")
        # faulthandler lists the newest thread first, so the main thread comes last.
        main = dump.strip().split("\n\n")[-1].splitlines()
        return Stack([line.strip() for line in main if line.startswith("  File")], dump)
    return Stack()
