"""Has torchrun fork its ranks from a process that has imported torch already."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from . import worker
from .launch.lifetime import die_with_parent
from .launch.scratch import Scratch


def preload(scratch: Scratch) -> None:
    """Imports what the workers of this job would."""
    gc.disable()
    worker.server(scratch.read_job().need.kind)
    gc.freeze()
    gc.enable()


def launch(scratch: Scratch, options: Sequence[str]) -> None:
    """As torchrun's `main` with these options does for the worker's module."""
    from torch.distributed import run as torchrun
    from torch.distributed.launcher import elastic_launch

    config, _, _ = torchrun.config_from_args(
        torchrun.parse_args([*options, "--start-method=fork", "worker"])
    )
    handlers = {signum: signal.getsignal(signum) for signum in signal.valid_signals()}

    def rank(parent: int) -> None:
        for signum, handler in handlers.items():
            if signal.getsignal(signum) != handler:
                signal.signal(signum, handler)
        die_with_parent(parent)
        # torchrun wants this function to return, which a keeper never does.
        own = os.getpid()
        if (keeper := os.fork()) == 0:
            _keep(scratch, own)
        if code := os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1]):
            if code < 0:
                os.kill(own, -code)
            os._exit(abs(code))

    elastic_launch(config, rank)(os.getpid())


def _keep(scratch: Scratch, parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        worker.main(scratch, parent)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
