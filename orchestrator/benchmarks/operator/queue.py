"""The groups of one operator on their way through workers. A crash costs no other's result."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...launch.blame import RankState
from ...launch.monitor import Timeouts
from ...launch.protocol import MeasuredVariant, Message, Started, VariantsChosen, VariantsMeasured
from ...launch.supervisor import Supervisor, Task
from ...results.plan import CaseGroup
from ...results.records import Environment, Failure, RankResult, Result, now
from .summary import RunContext, results_of

OnResults = Callable[[Task, Sequence[Result]], None]


@dataclass(frozen=True)
class QueuedGroup:
    """After a crash a group's members rerun one by one, each beside the reference if that is timed.

    `only` is then the member whose result counts.
    """

    task: Task
    group: CaseGroup
    only: str | None = None
    reference: str | None = None


class Queue:
    def __init__(
        self, tasks: Sequence[Task], describe: Callable[[Any], Environment], record: OnResults
    ) -> None:
        """`describe` gives the environment for a worker's variables."""
        self.current = tasks[0]
        self._queued = deque(QueuedGroup(task, task.group) for task in tasks)
        self._describe, self._record = describe, record
        self._environment: Environment | None = None
        self._started_at = now()
        # The variants and the reference of the group that the worker is on.
        self._announced: tuple[list[str], str] | None = None
        # A task is recorded whole, so that `resume` can tell what is missing.
        self._results: list[Result] = []

    def remaining(self) -> list[CaseGroup]:
        """All that is left, for a worker that has not seen any of it."""
        self._environment, self._announced = None, None
        return [queued.group for queued in self._queued]

    def take(self, message: Message) -> None:
        if isinstance(message, Started):
            self._environment = self._describe(message.variables)
        elif isinstance(message, VariantsChosen):
            self._announced = message.variants, message.reference
        else:
            assert isinstance(message, VariantsMeasured)
            self._conclude(self._queued.popleft(), message.variants)

    def recover(self, failure: Failure) -> None:
        if self._environment is None:
            # Starting again would only fail again, once for every group.
            self._environment = self._describe(None)
            while self._queued:
                self._fail(self._queued.popleft(), failure)
        if not self._queued:
            return
        queued = self._queued.popleft()
        if self._announced is None or queued.only is not None or len(self._announced[0]) < 2:
            self._fail(queued, failure)
        else:
            names, reference = self._announced
            for number, name in reversed(list(enumerate(names))):
                pair = tuple(dict.fromkeys([reference, name] if reference in names else [name]))
                skipped = queued.group.skipped if number == 0 else {}
                group = queued.group.replace(variants=pair, skip_variants=(), skipped=skipped)
                self._queued.appendleft(QueuedGroup(queued.task, group, name, reference))
        if queued.only is not None and queued.only == queued.reference:
            reason = f"The reference, {queued.reference}, failed."
            while self._queued and self._queued[0].task is queued.task:
                self._fail(self._queued.popleft(), Failure("skipped", reason))

    def _fail(self, queued: QueuedGroup, failure: Failure) -> None:
        known = self._announced[0] if self._announced else queued.group.variants
        names: Sequence[str | None] = [queued.only] if queued.only or known is None else known
        rank = RankResult(rank=0, stack=failure.stacks.get(0))
        failed = [MeasuredVariant(name, failure.status, failure.reason, rank) for name in names]
        self._conclude(queued, failed)

    def _conclude(self, queued: QueuedGroup, measured: list[MeasuredVariant]) -> None:

        assert self._environment is not None
        point, skipped, blank = queued.task.point, queued.group.skipped, RankResult(rank=0)
        measured += [MeasuredVariant(name, "skipped", why, blank) for name, why in skipped.items()]
        context = RunContext(
            self._started_at, self._environment, point.peak_tflops, point.peak_gb_per_s
        )
        self._results += [
            result
            for result in results_of(queued.group, measured, context)
            if queued.only in (None, result.case.variant) or result.case.variant in skipped
        ]
        self._announced = None
        if not self._queued or self._queued[0].task is not queued.task:
            results, self._results, self._started_at = self._results, [], now()
            self._record(queued.task, results)
            self.current = self._queued[0].task if self._queued else queued.task


def run_groups(
    tasks: Sequence[Task],
    supervisor: Supervisor,
    timeouts: Timeouts,
    record: OnResults,
    shown_as: Task | None = None,
) -> None:
    """Gives all tasks to one worker, and to a new one after each crash."""
    case, blank = tasks[0].case, [RankResult(rank=0, host=supervisor.allocation.machine.host)]
    queue = Queue(tasks, partial(supervisor.describe, case, blank), record)

    def update(states: Sequence[RankState], messages: Sequence[Message]) -> None:
        supervisor.code_of(case)
        for message in messages:
            queue.take(message)
        if messages:
            supervisor.flush()
        supervisor.listener.moved(shown_as or queue.current, states)

    while groups := queue.remaining():
        if failure := supervisor.pool.carry_out(tasks[0].workers, groups, timeouts, update):
            queue.recover(failure)
            supervisor.flush()
