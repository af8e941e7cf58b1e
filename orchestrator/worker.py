"""One rank. torchrun starts this module, which forks before it imports torch."""

import faulthandler
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .launch import variables
from .launch.beacon import Beacon
from .launch.keeper import fork_worker
from .launch.orders import Desk
from .launch.raised import describe_exception
from .launch.scratch import Scratch
from .launch.state import STACK_SIGNAL
from .records.case import Kind
from .records.files import write_json


def main(scratch: Scratch, parent: int) -> None:
    rank, job = int(os.environ["RANK"]), scratch.read_job()
    fork_worker(scratch, rank, parent)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(scratch.stack(rank), os.O_WRONLY | os.O_CREAT))
    desk = Desk(scratch, job, Beacon(scratch.beacon(rank)))
    try:
        os.environ.update(variables.for_worker(job, scratch, os.environ))
        # Another node need not have the directory.
        with suppress(OSError):
            os.chdir(job.home)
        # A user's file that parses its arguments at import should find none of ours.
        del sys.argv[1:]
        # Collecting during the import of torch costs a tenth of its time, and finds nothing.
        gc.disable()
        serve = server(job.need.kind)
        gc.freeze()
        gc.enable()
        serve(desk)
    # SystemExit too: a model that calls sys.exit has not finished, whatever the status.
    except BaseException as error:
        try:
            traceback.print_exc()
        finally:
            write_json(scratch.error(rank), describe_exception(error))
        # While this rank lives, the others wait for it instead of failing too.
        while True:
            signal.pause()


def server(kind: Kind) -> Callable[[Desk], None]:
    """Imports torch, and the function that takes this kind of order."""
    if kind == "operator":
        from .operators.serve import serve
    elif kind == "collective":
        from .measure.collectives import serve
    elif kind == "emulation":
        from .measure.emulate import serve
    else:
        from .measure.serve import serve
    return serve


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]))
