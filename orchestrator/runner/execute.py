"""The path that the command line and the Python interface share."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from ..launch import torchrun
from ..launch.context import LaunchContext, find_context
from ..launch.pool import OpenSite, Work
from ..launch.supervisor import Listener
from ..plan import saved
from ..plan.amend import Amendment
from ..plan.request import Request
from ..plan.schedule import preview, preview_missing
from ..results import folder
from ..results.records import Outcome
from ..settings.common import Launcher, Local, Nodes, Slurm
from ..settings.env import exported
from ..settings.secrets import refuse_unset, variables_in
from . import sbatch, slurm
from .run import JOB_WAIT_S, ReadOnlyFolder, Run, RunPart, held
from .slurm import before_requeue, mark


def execute(request: Request, listener: Listener) -> Outcome:
    for name in request.secrets:
        listener.say(f"note: A secret is not saved. To resume this run, set {name} to its value.")
    with exported(request.secrets):
        return _execute(request, listener)


def _execute(request: Request, listener: Listener) -> Outcome:
    launcher, out = request.shared.launcher, request.shared.out
    place = find_context(launcher)
    if isinstance(launcher, Slurm):
        slurm.check()
        with folder.claim(out, folder.REQUEST, saved.request_text(request)) as path:
            run = Run(request, path.absolute(), str(path), listener)
            job = slurm.submit(run)
        return slurm.follow(run, job)

    def work(open_site: OpenSite) -> Outcome:
        # Before the folder is taken, so that the same command can be run again.
        refuse_unset(variables_in(request))
        if earlier := before_requeue(request):
            listener.say(f"This job was requeued, and goes on in {earlier}.")
            with held(earlier, RunPart(), JOB_WAIT_S, listener.warn):
                return Run(request, earlier.absolute(), str(earlier), listener).carry_out(open_site)
        with folder.claim(out, folder.REQUEST, saved.request_text(request)) as path:
            mark(path)
            return Run(request, path.absolute(), str(path), listener).carry_out(open_site)

    return _at(place, work, listener, request)


def resume(
    path: Path,
    amendment: Amendment,
    retry: Collection[str],
    listener: Listener,
    part: RunPart | None = None,
) -> Outcome:
    """`retry` are the statuses to run again. `part` is given in a job that we submitted."""
    launcher = _launcher_of(path, amendment) if part is None else Local()

    @contextmanager
    def reopened() -> Iterator[Run]:
        saved.load_request(path)
        wait_s, unwritable = 0.0 if part is None else JOB_WAIT_S, None
        with ExitStack() as stack:
            try:
                stack.enter_context(held(path, part or RunPart(), wait_s, listener.warn))
            except ReadOnlyFolder as refusal:
                unwritable = refusal
            if part is None:
                slurm.refuse_while_queued(path)
            run = replace(_run_in(path, amendment, retry, listener), part=part or RunPart())
            stack.enter_context(chdir(run.request.home))
            stack.enter_context(exported(run.request.secrets))
            # A finished run is only printed.
            if unwritable and run.finished() is None:
                raise unwritable
            yield run

    if isinstance(launcher, Nodes) and amendment.launcher is None:
        # A finished run needs no rendezvous.
        with reopened() as run:
            if (outcome := run.finished()) is not None:
                return outcome
    if isinstance(launcher, Slurm):
        with reopened() as run:
            job = slurm.submit(run)
        return slurm.follow(run, job)

    def work(open_site: OpenSite) -> Outcome:
        with reopened() as run:
            return run.carry_out(open_site)

    return _at(find_context(launcher), work, listener)


def dry_run(request: Request) -> tuple[list[str], list[str]]:
    """A line for each planned case, and notes."""
    folder.check_free(request.shared.out)
    lines, notes = preview(request)
    if isinstance(request.shared.launcher, Slurm):
        path = Path(request.shared.out or folder.DEFAULT_PARENT / "DATE").absolute()
        parts = slurm.parts_of(request)
        notes.append(f"The job script:\n{sbatch.script(request, path, range(parts), parts)}")
    return lines, notes


def dry_resume(path: Path, amendment: Amendment, retry: Collection[str]) -> list[str]:
    """A line for each case that `resume` would run."""
    run = _run_in(path, amendment, retry, Listener())
    with chdir(run.request.home):
        points = None if run.request.search else saved.load_plan(run.path, run.request)
        return [] if run.finished() else preview_missing(run.request, points, run.records())


def _run_in(path: Path, amendment: Amendment, retry: Collection[str], listener: Listener) -> Run:
    request = amendment.apply(before := saved.load_request(path))
    amended = request != before
    if not Path(request.home).is_dir():
        request = replace(request, home=str(Path.cwd()))
    return Run(request, path.absolute(), str(path), listener, retry=retry, amended=amended)


def _launcher_of(path: Path, amendment: Amendment) -> Launcher:
    """Only the leading node needs the folder, where the launcher is known without it."""
    if (launcher := amendment.launcher) is not None and not isinstance(launcher, Slurm):
        return launcher
    if launcher is None and find_context(Local()) is not None:
        return Local()
    return amendment.apply(saved.load_request(path)).shared.launcher


def _at(
    place: LaunchContext | None, work: Work, listener: Listener, request: Request | None = None
) -> Outcome:
    """A node that resumes a run need not have its request."""
    if place is None:
        return work(torchrun.started)
    from ..launch.multinode.member import take_part

    return take_part(place, work, request.settings if request else {}, listener.say)
