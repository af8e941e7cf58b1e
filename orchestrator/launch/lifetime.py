"""Ties processes to the one that started them, so that none outlives a run."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process inside the GPU driver can take many seconds to act on SIGKILL.
EXIT_WAIT_S = 30.0
CLEAN_EXIT_S = 10.0


def die_with_parent(parent: int, signum: int = signal.SIGKILL) -> None:
    """Has the kernel send `signum` when `parent` ends, and exits if it already has."""
    _prctl(_PR_SET_PDEATHSIG, signum)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Keeps descendants below this process even if they detach themselves."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants(pid: int) -> None:
    """Kills everything below `pid`, and returns when it is gone."""
    deadline = time.monotonic() + EXIT_WAIT_S
    while time.monotonic() < deadline:
        living = False
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
                    living = living or process.status() != psutil.STATUS_ZOMBIE
        if pid == os.getpid():
            living = _reap()
        if not living:
            return
        time.sleep(0.01)


def stop_process(process: subprocess.Popen[bytes]) -> None:
    """Ends an agent, which on SIGTERM kills its descendants."""
    try:
        process.terminate()
        process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_WAIT_S)
    finally:
        if process.poll() is None:
            kill_descendants(process.pid)
            process.kill()
            process.wait()


def _reap() -> bool:
    """Collects the children that have ended, and says whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, *(ctypes.c_ulong(number) for number in (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")
