"""Hands tasks to workers, and records each whatever becomes of it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Infeasible
from ..results import folder
from ..results.case import Case
from ..results.graph_report import GraphReport
from ..results.journal import Recorder
from ..results.metrics import Summary
from ..results.plan import CaseGroup, Point
from ..results.records import (
    CodeVersion,
    Environment,
    Failure,
    RankResult,
    Ranks,
    Result,
    Status,
    now,
    shares_device,
)
from ..results.warnings import Notice
from . import environment
from .blame import RankState
from .monitor import Timeouts
from .placement import Allocation, Member, RankPlacement
from .pool import Pool
from .protocol import GraphsCaptured, Message, RanksMeasured, Started, Verified, WorkerSpec


@dataclass(frozen=True)
class Task:
    """One launch of one group. `arguments` are those of a command that runs it alone."""

    point: Point
    group: CaseGroup
    workers: WorkerSpec
    arguments: tuple[str, ...] = ()

    @property
    def case(self) -> Case:
        return self.group.case

    @property
    def replicate(self) -> int:
        return self.workers.replicate


class Listener:
    """Is told how a run goes, and ignores it. A subclass shows it."""

    def planned(self, tasks: Sequence[Task], done: int) -> None:
        """These are still to run, in this order. A search never says this."""

    def moved(self, task: Task, states: Sequence[RankState]) -> None:
        """Called several times a second."""

    def finished(self, task: Task, statuses: Sequence[str]) -> None:
        pass

    def show(self, stage: str, step: int = 0, total: int = 0) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def rescue(self, records: Sequence[Result]) -> None:
        """The run is cut short, and these could not be written."""


@dataclass(frozen=True, kw_only=True)
class CaseReport:
    """What the workers sent about one case. `failure` may have come after `ranks`."""

    task: Task
    started_at: str
    environment: Environment
    shared_device: bool = False
    # Each rank's, unless the case was skipped.
    hosts: Sequence[str] = ()
    ranks: Ranks = ()
    verified: Verified | None = None
    graphs: GraphReport | None = None
    failure: Failure | None = None

    def result(self, summary: Summary, warnings: Iterable[Notice] = ()) -> Result:
        verified = self.verified or Verified()
        result = self._record("incorrect" if verified.reason else "ok", self.ranks, summary)
        reason, rank = verified.reason, verified.rank
        if reason and rank is not None and len(set(self.hosts)) > 1:
            reason = f"{reason} Rank {rank} is on {self.hosts[rank]}."
        result = result.replace(reason=reason, failed_rank=rank, check=verified.check)
        return result.warned(*warnings, *verified.notices)

    def failed(self) -> Result:
        failure = self.failure
        assert failure is not None
        hosts: Sequence[str | None] = self.hosts or [None]
        ranks = [
            RankResult(rank=rank, host=host, stack=failure.stacks.get(rank))
            for rank, host in enumerate(hosts)
        ]
        result = self._record(failure.status, ranks, Summary())
        return result.replace(reason=failure.reason, failed_rank=failure.rank)

    def _record(self, status: Status, ranks: Ranks, summary: Summary) -> Result:
        case = self.task.case
        return Result(
            id=case.id,
            status=status,
            shared_device=self.shared_device or (case.processes > 1 and shares_device(ranks)),
            emulated=case.emulation is not None,
            interpreted=any(rank.interpreted for rank in ranks),
            started_at=self.started_at,
            case=case,
            ranks=ranks,
            summary=summary,
            environment=self.environment,
        )


class Supervisor:
    """What a kind of benchmark runs its tasks with."""

    def __init__(
        self, allocation: Allocation, pool: Pool, recorder: Recorder, listener: Listener
    ) -> None:
        self.allocation, self.pool = allocation, pool
        self.recorder, self.listener = recorder, listener
        self._changes = environment.EnvironmentChanges(recorder.records)
        self._code: dict[tuple[Any, ...], CodeVersion] = {}
        self._said: set[str] = set()
        self._notices: list[Notice] = []

    def warn_of_the_run(self, notices: Iterable[Notice]) -> None:
        """Shows these now, and puts them into every record."""
        for notice in notices:
            self._notices.append(notice)
            self._warn_once(notice.text)

    def skip(self, task: Task, reason: str) -> None:
        place, failure = self.describe(task.case, (), None), Failure("skipped", reason)
        report = CaseReport(task=task, started_at=now(), environment=place, failure=failure)
        self.record(task, [report.failed()])

    def measure(self, task: Task) -> CaseReport:
        """Runs a task of one case."""
        case, started_at, last = task.case, now(), dict[type[Message], Any]()

        def update(states: Sequence[RankState], messages: Sequence[Message]) -> None:
            last.update((type(message), message) for message in messages)
            self.code_of(case)
            self.listener.moved(task, states)

        timeouts = Timeouts(task.point.timeout_s, task.point.compile_timeout_s)
        failure = self.pool.carry_out(task.workers, [task.group], timeouts, update)
        ranks = last[RanksMeasured].ranks if RanksMeasured in last else []
        variables = last[Started].variables if Started in last else None
        return CaseReport(
            task=task,
            started_at=started_at,
            environment=self.describe(case, ranks, variables),
            shared_device=self._placements(case)[0].shared_device,
            hosts=[member.machine.host for member in self._members(case)],
            ranks=ranks,
            verified=last.get(Verified),
            graphs=last[GraphsCaptured].report if GraphsCaptured in last else None,
            failure=failure and self._with_snapshot(case, failure),
        )

    def record(self, task: Task, results: Sequence[Result]) -> None:
        """Adds a task's results to the run. `flush` writes them."""
        changes = [] if task.point.skip else self._changes.since_first(results[0])
        for change in changes:
            self._warn_once(change.text)
        reused = self.pool.reused and not task.point.skip
        first = [*self._notices, *task.point.notices]
        launch = {"replicate": task.replicate, "arguments": [*task.arguments]}
        for result in results:
            bare = result.replace(warnings=[], warning_codes=[], reused_workers=reused, **launch)
            bare = bare.replace(reason=result.reason and self.pool.redactor.text(result.reason))
            own = (one.replace(text=self.pool.redactor.text(one.text)) for one in result.notices)
            self.recorder.add([bare.warned(*first, *own, *changes)])
        self.listener.finished(task, [result.status for result in results])

    def flush(self) -> None:
        self.recorder.flush()
        if error := self.recorder.write_error:
            self._warn_once(f"{error} The run goes on, and keeps trying.")

    def describe(
        self, case: Case, ranks: Ranks, variables: Mapping[str, str] | None
    ) -> Environment:
        nodes, machine = list[Member](), self.allocation.machine
        with suppress(Infeasible):
            nodes = list({member.node: member for member in self._members(case)}.values())
        return environment.describe(case, machine, ranks, self.code_of(case), variables, nodes)

    def code_of(self, case: Case) -> CodeVersion:
        """As it was when first asked for after the workers started, since users go on editing."""
        key = self.pool.starts, *environment.own_files(case)
        if key not in self._code:
            self._code[key] = environment.describe_code(case)
        return self._code[key]

    def _placements(self, case: Case) -> list[RankPlacement]:
        return self.allocation.place(case.device == "cuda", case.processes)

    def _members(self, case: Case) -> list[Member]:
        """Each rank's."""
        return [self.allocation.members[own.member] for own in self._placements(case)]

    def _with_snapshot(self, case: Case, failure: Failure) -> Failure:
        path = folder.profile_of(case) / folder.OUT_OF_MEMORY.format(failure.rank or 0)
        if failure.status != "oom" or not (self.pool.folder / path).exists():
            return failure
        return replace(failure, reason=f"{failure.reason} Its memory snapshot is {path}.")

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.listener.warn(text)
