"""Runs a config on this machine, from planning to its record."""

from typing import Protocol

from ..plan.resolve import resolve
from ..plan.schema import Config
from ..records import folder
from ..records.case import Case
from . import torchrun
from .run import Outcome, begin, conclude
from .scratch import Job, new_scratch
from .watch import OnProgress, watch


class Observer(Protocol):
    def __call__(self, case: Case, /) -> OnProgress:
        """Told of the case when it is planned, and returns what to call as its ranks move."""


def supervise(config: Config, observer: Observer) -> Outcome:
    """However this call ends, no process that it started is left."""
    folder.check_free(config.out)
    with new_scratch() as scratch, torchrun.started(scratch, config.device) as ranks:
        machine = ranks.machine()
        run = begin(resolve(config, machine), machine)
        case = run.plan.case
        job = Job(case, str(run.folder.absolute()), run.plan.shared_device)
        ranks.start(job, threads=max(1, machine.cores // case.world_size))
        failure = watch(ranks, run.limits, observer(case))
        outcome = conclude(run, scratch, failure)
        if failure is None:
            ranks.finish()
        return outcome
