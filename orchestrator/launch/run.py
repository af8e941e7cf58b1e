"""A run in its folder, from whatever is there to the last record."""

from collections.abc import Callable, Iterator, Sequence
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
from ..records.files import save, to_json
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
    """The caller holds the folder's lock. `shown` is the folder as the user named it."""

    request: Request
    path: Path
    shown: str
    listener: Listener
    part: Part = field(default_factory=Part)

    def carry_out(self, open_site: OpenSite) -> Outcome:
        """However this call ends, no process that it started is left."""
        recorder = Recorder(self.part.journal(self.path), journal.gather(self.path))
        points = saved.load_plan(self.path, self.request)
        if points is not None and not schedule.missing(self.tasks(points), recorder.records):
            return self.outcome(points, recorder.records)
        configs = [ask.config for ask in self.request.asks]
        functions = {
            name
            for config in configs
            if isinstance(config, OpConfig) and config.op.family == "pointwise"
            if (name := getattr(config.op, "function", None))
        }
        self.listener.show(Stage.START_UP.label)
        with open_site(all(c.device == "cpu" for c in configs), sorted(functions)) as site:
            if self.request.search is not None:
                return self._search(site, recorder)
            points = points or self._plan(site.allocation)
            tasks = self.tasks(points)
            left = schedule.missing(tasks, recorder.records)
            _refuse_unfit(left, site.allocation)
            self.listener.planned(left, len(tasks) - len(left))
            with self._supervisor(site, recorder) as supervisor:
                supervisor.run(left)
        outcome = self.outcome(points, recorder.records, idle_note(points, site.allocation))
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
        if len(points) == 1:
            save(self.path / folder.CONFIG, to_yaml(settled_config(self.request, allocation)))
        return saved.keep_plan(self.path, self.request, points)

    def _search(self, site: Site, recorder: Recorder) -> Outcome:
        from ..search.trials import Trials
        from ..search.verdict import search

        settle(self.request, site.allocation)
        with self._supervisor(site, recorder) as supervisor:
            trials = Trials(self.request, site.allocation, supervisor)
            verdict = search(trials)
        # The verdict follows from the records, so a full disk costs only its file.
        with suppress(OSError):
            save(self.path / folder.PLAN, saved.plan_text(trials.points))
            save(self.path / folder.SEARCH, to_json(verdict, indent=2) + "\n")
        return Outcome(
            folder=self.shown,
            records=recorder.records,
            unwritten=recorder.unwritten,
            write_error=recorder.write_error,
            search=verdict,
        )

    @contextmanager
    def _supervisor(self, site: Site, recorder: Recorder) -> Iterator[Supervisor]:
        pool, clean = Pool(site, self.part.logs(self.path), self.request.home), False
        try:
            yield Supervisor(site.allocation, pool, recorder, self.listener)
            clean = True
        finally:
            recorder.flush()
            pool.close(clean)


def _refuse_unfit(tasks: Sequence[Task], allocation: Allocation) -> None:
    """A plan that was made for other nodes is not bent to fit these."""
    needs = {
        (task.case.device == "cuda", task.case.world_size, task.point.shared_device)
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
