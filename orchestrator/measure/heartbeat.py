"""A few bytes of shared memory in which a worker shows how far it is.

An update is a store to memory, so the timed loop can afford one in every step.
"""

import mmap
import os
import struct
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

_LAYOUT = struct.Struct("5q")
_PID, _STAGE, _STEP, _TICKS, _COMPILING = range(5)
_MILESTONE = 2**28


class Stage(IntEnum):
    START_UP = 0
    CONSTRUCTION = 1
    WRAPPING = 2
    FIRST_STEP = 3
    WARM_UP = 4
    TIMED_STEPS = 5
    BURN_IN = 6
    PROFILE = 7
    BREAKDOWN = 8
    CHECK = 9
    GRAPH_CAPTURE = 10
    # `step` then counts the groups of an operator.
    OPERATOR = 11
    GATHERING = 12
    # `step` is then the number of the assignment that is done.
    DONE = 13

    @property
    def label(self) -> str:
        return self.name.lower().replace("_up", "-up").replace("_in", "-in").replace("_", " ")


@dataclass(frozen=True)
class HeartbeatReading:
    """`ticks` counts points that all ranks pass in one order: the fewest marks the rank behind."""

    pid: int = 0
    stage: int = Stage.START_UP
    step: int = 0
    ticks: int = 0
    compiling: int = 0


class Heartbeat:
    """The worker's side. Without a path, nobody is watching."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            memory = mmap.mmap(-1, _LAYOUT.size)
        else:
            path.write_bytes(bytes(_LAYOUT.size))
            with path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), _LAYOUT.size)
        self._slots = memoryview(memory).cast("q")
        self._slots[_PID] = os.getpid()

    def enter(self, stage: Stage, step: int = 0) -> None:
        self._slots[_STAGE] = stage
        self._slots[_STEP] = step
        self.tick()

    def tick(self) -> None:
        self._slots[_TICKS] += 1

    def pass_milestone(self) -> None:
        """For a point that all ranks pass, where their ticks in between may differ in number."""
        self._slots[_TICKS] = (self._slots[_TICKS] // _MILESTONE + 1) * _MILESTONE

    def set_compiling(self, compiling: bool) -> None:
        self._slots[_COMPILING] = compiling


def read_heartbeat(path: Path) -> HeartbeatReading:
    try:
        return HeartbeatReading(*_LAYOUT.unpack(path.read_bytes()))
    except (FileNotFoundError, struct.error):
        return HeartbeatReading()
