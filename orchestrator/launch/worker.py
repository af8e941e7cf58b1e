"""One rank, as torchrun starts it.

It forks before it imports torch. The child is the worker, and the parent its reaper, which reports
how the worker ended.
"""

import faulthandler
import gc
import importlib
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType

from ..measure.exceptions import describe_exception
from ..measure.heartbeat import Heartbeat
from ..results.decode import gc_paused
from . import variables
from .blame import STACK_SIGNAL, Exit
from .lifetime import adopt_orphans, die_with_parent, kill_descendants
from .protocol import Channel, Scratch

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def fork_worker(scratch: Scratch, rank: int, parent: int) -> None:
    """Returns in a new child whose output goes to its log. The calling process never returns.

    It waits for the child, records its exit, ends whatever the child started, and exits with 0:
    on any other status torchrun would kill the other ranks before they can be examined.
    """
    die_with_parent(parent, signal.SIGTERM)
    adopt_orphans()
    _redirect_output(scratch.of_rank(rank, "log"))
    reaper, oom_kills = os.getpid(), _oom_kills()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    worker = os.fork()
    if worker == 0:
        die_with_parent(reaper)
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
        scratch.report(rank, "exit", Exit(code, oom_killed))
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


def import_frozen(name: str) -> ModuleType:
    """Collecting garbage while torch is imported costs a tenth of the time, and finds none."""
    with gc_paused():
        module = importlib.import_module(name)
        gc.freeze()
    return module


def main(scratch: Scratch, parent: int) -> None:
    rank, job = int(os.environ["RANK"]), scratch.read_job()
    fork_worker(scratch, rank, parent)
    faulthandler.enable()
    faulthandler.register(
        STACK_SIGNAL, os.open(scratch.of_rank(rank, "stack"), os.O_WRONLY | os.O_CREAT)
    )
    channel = Channel(scratch, job, Heartbeat(scratch.of_rank(rank, "heartbeat")), rank)
    try:
        os.environ.update(variables.for_worker(job, rank, scratch, os.environ))
        # Another node need not have the directory.
        with suppress(OSError):
            os.chdir(job.home)
        # A user's file that parses its arguments at import should find none of ours.
        del sys.argv[1:]
        import_frozen(job.spec.module).serve(channel)
    # SystemExit too: a model that calls sys.exit has not finished, whatever the status.
    except BaseException as error:
        try:
            traceback.print_exc()
        finally:
            scratch.report(rank, "error", describe_exception(error))
        # While this rank lives, the others wait for it instead of failing too.
        while True:
            signal.pause()


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]))
