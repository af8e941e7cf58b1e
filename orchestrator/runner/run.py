"""A run in its folder, from whatever is there to the last record."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..benchmarks.operator.config import OperatorConfig
from ..benchmarks.registry import kind_for, run_tasks
from ..config.parse import to_yaml
from ..errors import Infeasible, RequestError
from ..launch.placement import Allocation
from ..launch.pool import OpenSite, Pool, Site, SiteNeeds
from ..launch.protocol import passed_on
from ..launch.shortfalls import shortfalls
from ..launch.supervisor import Listener, Supervisor, Task
from ..measure.heartbeat import Stage
from ..plan import saved, schedule
from ..plan.request import Request
from ..plan.schedule import idle_note, plan_points
from ..results import folder, journal
from ..results.files import locked, save
from ..results.journal import Recorder
from ..results.plan import Point
from ..results.records import Outcome, Result
from ..search.trials import Trials
from ..search.verdict import search
from ..settings.secrets import refuse_unset, variables_in
from .restore import RestorableFolder

# A requeued job can start while its last run is still being killed.
JOB_WAIT_S = 120.0
_REMOVED = (
    "Files were removed from {} during the run. Its request, plan and records have been written "
    "again. Earlier logs, profiles and graphs may be missing."
)


class ReadOnlyFolder(RequestError):
    """The folder can at most be read."""


@dataclass(frozen=True)
class RunPart:
    """One of the jobs that a run is divided into."""

    number: int = 0
    of: int = 1

    def journal(self, path: Path) -> Path:
        if self.of == 1:
            return path / journal.FILE_NAME
        return path / journal.SHARDS / f"{self.number}.jsonl"

    def logs(self, path: Path) -> Path:
        return path / folder.LOGS / ("" if self.of == 1 else f"job{self.number}")


@contextmanager
def held(path: Path, part: RunPart, wait_s: float, warn: Callable[[str], None]) -> Iterator[None]:
    """Locks the folder, or one part of it, and makes its journal fit for appending."""
    path, whole = path.absolute(), part.of == 1
    file = part.journal(path)
    with ExitStack() as stack:
        try:
            safe = stack.enter_context(locked(path / folder.LOCK, shared=not whole, wait_s=wait_s))
            if not whole:
                file.parent.mkdir(exist_ok=True)
                stack.enter_context(locked(file.with_name(f".{part.number}.lock"), wait_s=wait_s))
                journal.mend(file)
            else:
                journal.merge(path)
        except BlockingIOError:
            raise RequestError(f"Another run is still working in {path}.") from None
        except OSError as error:
            raise ReadOnlyFolder(f"Cannot write to {path}: {error.strerror}.") from None
        if not safe:
            warn(f"{path} has no file locks, so another run in it would go unnoticed.")
        yield
        # Without locks or without room the shard stays, where `load` and `resume` find it.
        if safe and not whole:
            with suppress(OSError), locked(file.with_name(".merge.lock"), wait_s=JOB_WAIT_S):
                journal.merge(path, [file])


@dataclass(frozen=True)
class Run:
    """The caller holds the folder's lock. `shown` is the folder as the user named it.

    The folder is not changed until it is certain that the run is not refused.
    """

    request: Request
    path: Path
    shown: str
    listener: Listener
    part: RunPart = field(default_factory=RunPart)
    # The statuses to run again, and whether `request` is newer than its file.
    retry: Collection[str] = ()
    amended: bool = False

    def records(self) -> list[Result]:
        """Those that count: without the ones to retry."""
        records = journal.gather(self.path)
        again = journal.to_retry(records, self.retry)
        return [record for record in records if record.key not in again]

    def finished(self) -> Outcome | None:
        """The outcome, if nothing is left to run."""
        return self.finished_by(saved.load_plan(self.path, self.request), self.records())

    def finished_by(self, points: list[Point] | None, records: list[Result]) -> Outcome | None:
        """As `finished`, for a caller that has read the plan and the records."""
        if points is None:
            return None
        if self.request.search is None:
            left = schedule.missing(self.tasks(points), records)
            return None if left else self.outcome(points, records)
        verdict = saved.load_verdict(self.path)
        if verdict is None or self._reopens_search():
            return None
        return Outcome(folder=self.shown, records=records, search=verdict)

    def commit(self) -> None:
        if self._reopens_search():
            (self.path / folder.SEARCH).unlink(missing_ok=True)
        if self.amended:
            save(self.path / folder.REQUEST, saved.request_text(self.request))
        if self.retry:
            journal.set_aside(self.path, journal.to_retry(journal.gather(self.path), self.retry))

    def carry_out(self, open_site: OpenSite) -> Outcome:
        """However this call ends, no process that it started is left."""
        points, records = saved.load_plan(self.path, self.request), self.records()
        if (outcome := self.finished_by(points, records)) is not None:
            return outcome
        needs, launcher = _needs(self.request), self.request.shared.launcher
        self.listener.show(Stage.START_UP.label)
        with ExitStack() as stack:
            file = self.part.journal(self.path)
            place = RestorableFolder(self.path, file, stack)
            recorder = Recorder(file, records, place.restore)
            site = stack.enter_context(open_site(needs))
            allocation = site.allocation
            # The folder may have been removed while torch started.
            place.restore(records)
            # Another job of an array may have made the plan while torch started.
            points = points or saved.load_plan(self.path, self.request) or self._plan(site)
            tasks = self.tasks(points)
            left = tasks if self.request.search else schedule.missing(tasks, recorder.records)
            _refuse_unfit(left, allocation)
            refuse_unset(variables_in([passed_on(t.case) for t in left if not t.point.skip]))
            self.commit()
            place.copy_files()
            with self._supervisor(site, recorder) as supervisor:
                lacking = shortfalls(allocation, launcher, os.environ, needs.cpu_only)
                supervisor.warn_of_the_run(lacking)
                if self.request.search is not None:
                    outcome = self._search(points, supervisor)
                else:
                    self.listener.planned(left, len(tasks) - len(left))
                    run_tasks(left, supervisor)
                    notes = idle_note(points, allocation)
                    outcome = self.outcome(points, recorder.records, notes)
        if (place.restored or recorder.rewritten) and not recorder.write_error:
            outcome = replace(outcome, unfinished=_REMOVED.format(self.shown))
        return replace(outcome, unwritten=recorder.unwritten, write_error=recorder.write_error)

    def tasks(self, points: Sequence[Point]) -> list[Task]:
        own = schedule.share_of(points, self.part.number, self.part.of)
        return schedule.tasks_of(own, self.request.shared.replicates)

    def outcome(
        self, points: Sequence[Point], records: Sequence[Result], notes: Sequence[str] = ()
    ) -> Outcome:
        notes = [*dict.fromkeys(note for point in points for note in point.notes), *notes]
        if repeats := len(points) - len(schedule.distinct(points)):
            notes.append(f"{repeats} of the {len(points)} points came to the same case as another.")
        configs = (point.config for point in self.request.points)
        columns = next((own.metrics for own in configs if isinstance(own, OperatorConfig)), None)
        records = schedule.in_plan_order(points, records)
        return Outcome(folder=self.shown, records=records, notes=notes, columns=columns)

    def _plan(self, site: Site) -> list[Point]:
        points = plan_points(self.request, site.allocation)
        if len(points) == 1 and self.request.search is None:
            config, _ = kind_for(self.request.shared).plan(self.request.shared, site.allocation)
            save(self.path / folder.CONFIG, to_yaml(config))
        return saved.keep_plan(self.path, self.request, points)

    def _reopens_search(self) -> bool:
        if self.request.search is None:
            return False
        before = saved.load_request(self.path).shared.replicates
        retried = journal.to_retry(journal.gather(self.path), self.retry)
        return bool(retried) or before != self.request.shared.replicates

    def _search(self, points: Sequence[Point], supervisor: Supervisor) -> Outcome:
        verdict = search(Trials(self.request, points, supervisor))
        supervisor.flush()
        # The verdict follows from the records, so a full disk costs only its file.
        with suppress(OSError):
            if not supervisor.recorder.unwritten:
                saved.save_verdict(self.path, verdict)
        return Outcome(folder=self.shown, records=supervisor.recorder.records, search=verdict)

    @contextmanager
    def _supervisor(self, site: Site, recorder: Recorder) -> Iterator[Supervisor]:
        pool, clean = Pool(site, self.path, self.part.logs(self.path), self.request.home), False
        try:
            yield Supervisor(site.allocation, pool, recorder, self.listener)
            clean = True
        finally:
            recorder.flush()
            if recorder.unwritten and not clean:
                self.listener.rescue(recorder.unwritten)
            pool.close(clean)


def _needs(request: Request) -> SiteNeeds:
    configs = [point.config for point in request.points]
    functions = {name for own in configs for name in kind_for(own).torch_functions(own)}
    files = {file for own in configs for file in kind_for(own).user_files(own)}
    cpu_only = all(own.device == "cpu" for own in configs)
    return SiteNeeds(cpu_only, sorted(functions), sorted(files), request.home)


def _refuse_unfit(tasks: Sequence[Task], allocation: Allocation) -> None:
    """A plan that was made for other nodes is not bent to fit these."""
    needs = {
        (task.case.device == "cuda", task.case.processes, task.point.shared_device)
        for task in tasks
        if not task.point.skip
    }
    for cuda, ranks, shared in sorted(needs):
        try:
            if allocation.place(cuda, ranks)[0].shared_device and not shared:
                raise Infeasible(f"Its {ranks} ranks would have to share GPUs.")
        except Infeasible as refusal:
            cause = f"This run was planned for other hardware. {refusal.cause}"
            raise RequestError(f"{cause} Resume it on nodes like those.") from None
