"""Stays beside a worker to report how it ended, which the worker cannot do for itself."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ..records.files import write_json
from .lifetime import adopt_orphans, die_with_parent, kill_descendants
from .scratch import Scratch
from .state import Exit

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def fork_worker(scratch: Scratch, rank: int, parent: int) -> None:
    """Returns in a new child whose output goes to its log. The calling process never returns.

    It waits for the child, records its exit, ends whatever the child started, and exits with 0:
    on any other status torchrun would kill the other ranks before they can be examined.
    """
    die_with_parent(parent, signal.SIGTERM)
    adopt_orphans()
    _redirect_output(scratch.log(rank))
    keeper, oom_kills = os.getpid(), _oom_kills()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    worker = os.fork()
    if worker == 0:
        die_with_parent(keeper)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        # When memory runs out, the kernel should take the benchmark and not a bystander.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        return
    for signum in _STOP_SIGNALS:
        signal.signal(signum, _stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    try:
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        oom_killed = code == -signal.SIGKILL and _oom_kills() > oom_kills
        write_json(scratch.exit(rank), Exit(code, oom_killed))
    finally:
        _stop(0, None)


def _stop(signum: int, frame: FrameType | None) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    kill_descendants(os.getpid())
    os._exit(128 + signum if signum else 0)


def _redirect_output(log: Path) -> None:
    with log.open("ab") as file, Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
