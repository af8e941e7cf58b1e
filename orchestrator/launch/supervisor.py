"""Runs tasks, and records each whatever becomes of it."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import Unfit
from ..plan.render import arguments_of
from ..plan.schedule import Need
from ..plan.seating import Allocation, Seat
from ..records import folder
from ..records.case import Case
from ..records.point import Task
from ..records.recorder import Recorder
from ..records.result import Failure, RankResult, Result, Summary, now
from . import environment
from .listener import Listener
from .pool import Pool
from .queue import Queue
from .state import RankState
from .watch import Limits


class Supervisor:
    def __init__(
        self, allocation: Allocation, pool: Pool, recorder: Recorder, listener: Listener
    ) -> None:
        self.recorder, self.listener = recorder, listener
        self._allocation, self._machine, self._pool = allocation, allocation.machine, pool
        self._changes = environment.Changes(recorder.records)
        self._code: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._said: set[str] = set()

    def run(self, tasks: Sequence[Task]) -> None:
        for _, batch in itertools.groupby(tasks, lambda task: (id(task.point), task.replicate)):
            first, *rest = batch
            if first.point.skip:
                self._skip(first)
            elif first.case.is_operator:
                self._run_groups([first, *rest])
            else:
                for task in (first, *rest):
                    self._run_case(task)
                    self._flush()
            self._flush()

    def dismiss_workers(self) -> None:
        self._pool.end(clean=True)

    def _skip(self, task: Task) -> None:
        assert task.point.skip is not None
        self._record(task, [self._failed(task.case, Failure("skipped", task.point.skip), now())])

    def _run_case(self, task: Task) -> None:
        case, point, gathered = task.case, task.point, dict[str, Any]()
        need, started_at = Need.of(case, task.replicate), now()

        def update(states: Sequence[RankState], messages: Sequence[dict[str, Any]]) -> None:
            for message in messages:
                gathered.update(message)
            self._code_of(case)
            self.listener.moved(task, states)

        limits = Limits(point.timeout_s, point.compile_timeout_s)
        failure = self._pool.carry_out(need, [task.group], limits, update)
        if "ranks" in gathered and (failure is None or case.checked or case.graph_options):
            # Not at the top: pandas takes half a second, which a refusal should not wait for.
            from .results import Report, measured

            report = Report(gathered, failure, started_at)
            found = self._describe(case, report.ranks, gathered["variables"])
            result = measured(task, report, self._machine.cores, found)
        else:
            assert failure is not None
            result = self._failed(case, self._with_snapshot(case, failure), started_at)
        shared = result.shared_device or self._seats(case)[0].shared_device
        result, reused = replace(result, shared_device=shared), self._pool.reused
        try:
            if "graphs" in gathered:
                result = self._with_graphs(task, result, gathered["graphs"])
        except BaseException:
            text = "The run was stopped while its graphs were being timed."
            result = replace(result, warnings=[*result.warnings, text])
            raise
        finally:
            self._pool.reused = reused
            self._record(task, [result])

    def _with_graphs(self, task: Task, result: Result, report: Mapping[str, Any]) -> Result:
        from .graphbench import benchmarked

        moved = partial(self.listener.moved, task)
        return replace(result, graph_report=benchmarked(task, report, result, self._pool, moved))

    def _with_snapshot(self, case: Case, failure: Failure) -> Failure:
        path = folder.profile_of(case) / folder.out_of_memory_file(failure.rank or 0)
        if failure.status != "oom" or not (self._pool.folder / path).exists():
            return failure
        return replace(failure, reason=f"{failure.reason} Its memory snapshot is {path}.")

    def _run_groups(self, tasks: Sequence[Task]) -> None:
        case, point = tasks[0].case, tasks[0].point
        blank = [RankResult(rank=0, host=self._machine.host)]
        queue = Queue(tasks, lambda variables: self._describe(case, blank, variables), self._record)

        def update(states: Sequence[RankState], messages: Sequence[dict[str, Any]]) -> None:
            self._code_of(case)
            for message in messages:
                queue.take(message)
            if messages:
                self._flush()
            self.listener.moved(queue.current, states)

        limits = Limits(point.timeout_s, point.compile_timeout_s, for_each_step=True)
        need = Need.of(case, tasks[0].replicate)
        while groups := queue.next_order():
            if failure := self._pool.carry_out(need, groups, limits, update):
                queue.recover(failure)
                self._flush()

    def _failed(self, case: Case, failure: Failure, started_at: str) -> Result:
        count = 0 if failure.status == "skipped" else case.processes
        ranks = [RankResult(rank=rank, stack=failure.stacks.get(rank)) for rank in range(count)]
        return Result(
            id=case.id,
            status=failure.status,
            reason=failure.reason,
            failed_rank=failure.rank,
            shared_device=False,
            emulated=case.emulation is not None,
            started_at=started_at,
            case=case,
            ranks=ranks or [RankResult(rank=0)],
            summary=Summary(),
            warnings=[],
            environment=self._describe(case, ranks, None),
        )

    def _record(self, task: Task, results: Sequence[Result]) -> None:
        case, arguments, group = task.case, arguments_of(task), None
        if case.is_operator:
            group = {"id": task.group.id, "members": [result.id for result in results]}
        changes = [] if task.point.skip else self._changes.since_first(case, results[0].environment)
        for text in changes:
            self._warn_once(text)
        if any(
            result.summary.reference == result.case.variant is not None
            and self.recorder.find(result.id, task.replicate)
            for result in results
        ):
            changes.append("Its speed-up is over another run of the reference than the one shown.")
        self.recorder.add(
            replace(
                result,
                replicate=task.replicate,
                arguments=arguments,
                reused_workers=self._pool.reused and not task.point.skip,
                group=group,
                warnings=[*task.point.warnings, *result.warnings, *changes],
            )
            for result in results
        )
        self.listener.finished(task, [result.status for result in results])

    def _flush(self) -> None:
        self.recorder.flush()
        if error := self.recorder.write_error:
            self._warn_once(f"{error} The run goes on, and keeps trying.")

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.listener.warn(text)

    def _describe(
        self, case: Case, ranks: Sequence[RankResult], variables: Mapping[str, str] | None
    ) -> dict[str, Any]:
        found = environment.describe(case, self._machine, ranks, self._code_of(case), variables)
        with suppress(Unfit):
            found["topology"]["nodes"] = len({seat.node for seat in self._seats(case)})
        return found

    def _seats(self, case: Case) -> list[Seat]:
        return self._allocation.seats(case.device == "cuda", case.processes)

    def _code_of(self, case: Case) -> dict[str, Any]:
        """As it was when the workers started, since users go on editing."""
        key = self._pool.starts, *environment.own_files(case)
        if key not in self._code:
            self._code[key] = environment.describe_code(case)
        return self._code[key]
