"""What can be known about a rank from outside it."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ..measure.exceptions import Raised
from ..measure.heartbeat import HeartbeatReading, Stage, read_heartbeat
from ..results.files import read_json
from .protocol import Scratch

STACK_SIGNAL = signal.SIGUSR2
STACK_WAIT_S = 2.0


@dataclass(frozen=True)
class Exit:
    code: int
    oom_killed: bool = False


@dataclass(frozen=True)
class RankState:
    rank: int
    reading: HeartbeatReading = field(default_factory=HeartbeatReading)
    raised: Raised | None = None
    exit: Exit | None = None

    @property
    def done(self) -> bool:
        return self.reading.stage == Stage.DONE


@dataclass(frozen=True)
class StackDump:
    """The innermost-first frames of a rank's main thread, and the dump of all its threads."""

    frames: Sequence[str] = ()
    dump: str = ""
    stopped: bool = False


def observe(scratch: Scratch, rank: int) -> RankState:
    # In this order, a rank seen to have exited is seen with everything that it wrote before.
    ended = read_json(scratch.exit(rank), Exit)
    raised = read_json(scratch.error(rank), Raised)
    return RankState(rank, read_heartbeat(scratch.heartbeat(rank)), raised, ended)


def capture_stack(scratch: Scratch, rank: int) -> StackDump:
    """Asks a worker on this node where it is. It can answer even from inside a C call."""
    state, path = observe(scratch, rank), scratch.stack(rank)
    if state.exit is not None or not state.reading.pid:
        return StackDump()
    with suppress(psutil.Error, OSError):
        if psutil.Process(state.reading.pid).status() == psutil.STATUS_STOPPED:
            return StackDump(stopped=True)
        os.kill(state.reading.pid, STACK_SIGNAL)
        deadline, size = time.monotonic() + STACK_WAIT_S, 0
        while time.monotonic() < deadline and (size == 0 or path.stat().st_size != size):
            size = path.stat().st_size
            time.sleep(0.02)
        dump = path.read_text(errors="replace")
        # faulthandler lists the newest thread first, so the main thread comes last.
        main = dump.strip().split("\n\n")[-1].splitlines()
        return StackDump([line.strip() for line in main if line.startswith("  File")], dump)
    return StackDump()
