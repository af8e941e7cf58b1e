"""A run in its folder, from whatever is there to the last record."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import RequestError, Unfit
from ..plan import saved, schedule
from ..plan.opschema import OpConfig
from ..plan.points import idle_note, settle, settled_config
from ..plan.render import to_yaml
from ..plan.request import Request
from ..plan.seating import Allocation
from ..records import folder, journal
from ..records.files import save
from ..records.journal import Record
from ..records.outcome import Outcome
from ..records.point import Point, Task
from ..records.recorder import Recorder
from .beacon import Stage
from .crew import Site
from .holding import Part
from .listener import Listener
from .pool import Pool
from .supervisor import Supervisor

# Takes whether every case is on the CPU, and the names of torch's that the cases call.
OpenSite = Callable[[bool, Sequence[str]], AbstractContextManager[Site]]


@dataclass(frozen=True)
class Run:
    """The caller holds the folder's lock. `shown` is the folder as the user named it.

    The folder is not changed until it is certain that the run is not refused.
    """

    request: Request
    path: Path
    shown: str
    listener: Listener
    part: Part = field(default_factory=Part)
    # The statuses to run again, and whether `request` is newer than its file.
    retry: Collection[str] = ()
    amended: bool = False

    def records(self) -> list[Record]:
        """Those that count: without the ones to retry."""
        records = journal.gather(self.path)
        again = journal.to_retry(records, self.retry)
        return [record for record in records if journal.key_of(record) not in again]

    def finished(self) -> Outcome | None:
        """The outcome, if nothing is left to run."""
        return self.finished_by(saved.load_plan(self.path, self.request), self.records())

    def finished_by(self, points: list[Point] | None, records: list[Record]) -> Outcome | None:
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
        recorder = Recorder(self.part.journal(self.path), records)
        configs = [ask.config for ask in self.request.asks]
        functions = {
            name
            for config in configs
            if isinstance(config, OpConfig) and config.op.family == "pointwise"
            if (name := getattr(config.op, "function", None))
        }
        self.listener.show(Stage.START_UP.label)
        with open_site(all(c.device == "cpu" for c in configs), sorted(functions)) as site:
            # Another job of an array may have made the plan while torch started.
            points = (
                points or saved.load_plan(self.path, self.request) or self._plan(site.allocation)
            )
            tasks = self.tasks(points)
            left = tasks if self.request.search else schedule.missing(tasks, recorder.records)
            _refuse_unfit(left, site.allocation)
            self.commit()
            with self._supervisor(site, recorder) as supervisor:
                if self.request.search is not None:
                    outcome = self._search(points, site.allocation, supervisor)
                else:
                    self.listener.planned(left, len(tasks) - len(left))
                    supervisor.run(left)
                    outcome = self.outcome(
                        points, recorder.records, idle_note(points, site.allocation)
                    )
        return replace(outcome, unwritten=recorder.unwritten, write_error=recorder.write_error)

    def tasks(self, points: Sequence[Point]) -> list[Task]:
        own = schedule.share_of(points, self.part.number, self.part.of)
        return schedule.tasks_of(own, self.request.shared.replicates)

    def outcome(
        self, points: Sequence[Point], records: Sequence[dict[str, Any]], notes: Sequence[str] = ()
    ) -> Outcome:
        notes = [*dict.fromkeys(note for point in points for note in point.notes), *notes]
        if repeats := len(points) - len(schedule.distinct(points)):
            notes.append(f"{repeats} of the {len(points)} points came to the same case as another.")
        configs = (ask.config for ask in self.request.asks if isinstance(ask.config, OpConfig))
        return Outcome(
            folder=self.shown,
            records=schedule.in_plan_order(points, records),
            notes=notes,
            metrics=next((config.metrics for config in configs), None),
        )

    def _plan(self, allocation: Allocation) -> list[Point]:
        points = settle(self.request, allocation)
        if len(points) == 1 and self.request.search is None:
            save(self.path / folder.CONFIG, to_yaml(settled_config(self.request, allocation)))
        return saved.keep_plan(self.path, self.request, points)

    def _reopens_search(self) -> bool:
        if self.request.search is None:
            return False
        before = saved.load_request(self.path).shared.replicates
        retried = journal.to_retry(journal.gather(self.path), self.retry)
        return bool(retried) or before != self.request.shared.replicates

    def _search(
        self, points: Sequence[Point], allocation: Allocation, supervisor: Supervisor
    ) -> Outcome:
        from ..search.trials import Trials
        from ..search.verdict import search

        verdict = search(Trials(self.request, points, allocation, supervisor))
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


def _refuse_unfit(tasks: Sequence[Task], allocation: Allocation) -> None:
    """A plan that was made for other nodes is not bent to fit these."""
    needs = {
        (task.case.device == "cuda", task.case.processes, task.point.shared_device)
        for task in tasks
        if not task.point.skip
    }
    for cuda, ranks, shared in sorted(needs):
        try:
            if allocation.seats(cuda, ranks)[0].shared_device and not shared:
                raise Unfit(f"Its {ranks} ranks would have to share GPUs.")
        except Unfit as fault:
            cause = str(fault).removesuffix(" Use device=cpu.").removesuffix(" Leave it out.")
            raise RequestError(
                f"This run was planned for other hardware. {cause} Resume it on nodes like those."
            ) from None
