"""One rank. torchrun starts this module, which forks before it imports torch."""

import faulthandler
import os
import signal
import sys
import traceback
from pathlib import Path

from .launch import variables
from .launch.beacon import Beacon, Stage
from .launch.keeper import fork_worker
from .launch.raised import describe_exception
from .launch.scratch import Job, Scratch
from .launch.state import STACK_SIGNAL
from .records import folder
from .records.files import write_json


def main(scratch: Scratch, parent: int) -> None:
    rank, job = int(os.environ["RANK"]), scratch.read_job()
    fork_worker(scratch, rank, folder.rank_log(Path(job.folder), rank), parent)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(scratch.stack(rank), os.O_WRONLY | os.O_CREAT))
    beacon = Beacon(scratch.beacon(rank))
    try:
        os.environ.update(variables.for_worker(job, scratch, os.environ))
        # A user's file that parses its arguments at import should find none of ours.
        del sys.argv[1:]
        if job.groups:
            from .operators.serve import serve

            serve(job.groups, scratch.stream, beacon)
        else:
            _measure_model(job, scratch, beacon)
    # SystemExit too: a model that calls sys.exit has not finished, whatever the status.
    except BaseException as error:
        try:
            traceback.print_exc()
        finally:
            write_json(scratch.error(rank), describe_exception(error))
        # While this rank lives, the others wait for it instead of failing too.
        while True:
            signal.pause()


def _measure_model(job: Job, scratch: Scratch, beacon: Beacon) -> None:
    from .measure.rank import measure_rank
    from .runtime.world import join, open_store

    world = join(job.case, open_store(scratch.root / "store", job.store_prefix))
    in_effect = variables.recorded(os.environ)
    result = measure_rank(job.case, world, beacon)
    beacon.enter(Stage.GATHERING)
    ranks = world.gather(result)
    if world.rank == 0:
        write_json(scratch.gathered, {"ranks": ranks, "variables": in_effect})
    world.barrier()
    beacon.enter(Stage.DONE)
    world.leave()


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]))
