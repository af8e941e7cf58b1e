"""The groups of one operator on their way through workers. A fault costs no other's result."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..records.group import Group, Measured
from ..records.point import Task
from ..records.result import Failure, RankResult, Result, now


@dataclass(frozen=True)
class Turn:
    """After a fault a group's members rerun one by one, each beside the reference if that is timed.

    `only` is then the member whose result counts.
    """

    task: Task
    group: Group
    only: str | None = None
    reference: str | None = None


class Queue:
    def __init__(
        self,
        tasks: Sequence[Task],
        describe: Callable[[Mapping[str, str] | None], dict[str, Any]],
        record: Callable[[Task, Sequence[Result]], None],
    ) -> None:
        """`describe` gives the environment for a worker's variables."""
        self.current = tasks[0]
        self._turns = deque(Turn(task, task.group) for task in tasks)
        self._describe, self._record = describe, record
        self._environment: dict[str, Any] | None = None
        self._started_at = now()
        # The variants and the reference of the group that the worker is on.
        self._announced: tuple[list[str], str] | None = None
        # A task is recorded whole, so that `resume` can tell what is missing.
        self._results: list[Result] = []

    def next_order(self) -> list[Group]:
        """All that is left, for a worker that has not seen any of it."""
        self._environment, self._announced = None, None
        return [turn.group for turn in self._turns]

    def take(self, message: Mapping[str, Any]) -> None:
        if "variables" in message:
            self._environment = self._describe(message["variables"])
        elif "variants" in message:
            self._announced = message["variants"], message["reference"]
        else:
            self._conclude(
                self._turns.popleft(), list(map(Measured.from_json, message["measured"]))
            )

    def recover(self, failure: Failure) -> None:
        if self._environment is None:
            # Starting again would only fail again, once for every group.
            self._environment = self._describe(None)
            while self._turns:
                self._fail(self._turns.popleft(), failure)
        if not self._turns:
            return
        turn = self._turns.popleft()
        if self._announced is None or turn.only is not None or len(self._announced[0]) < 2:
            self._fail(turn, failure)
        else:
            names, reference = self._announced
            for number, name in reversed(list(enumerate(names))):
                pair = tuple(dict.fromkeys([*([reference] if reference in names else []), name]))
                skipped = turn.group.skipped if number == 0 else {}
                group = replace(turn.group, variants=pair, skip_variants=(), skipped=skipped)
                self._turns.appendleft(Turn(turn.task, group, name, reference))
        if turn.only is not None and turn.only == turn.reference:
            reason = f"The reference, {turn.reference}, failed."
            while self._turns and self._turns[0].task is turn.task:
                self._fail(self._turns.popleft(), Failure("skipped", reason))

    def _fail(self, turn: Turn, failure: Failure) -> None:
        known = self._announced[0] if self._announced else turn.group.variants
        names: Sequence[str | None] = [turn.only] if turn.only or known is None else known
        rank = RankResult(rank=0, stack=failure.stacks.get(0))
        self._conclude(turn, [Measured(n, failure.status, failure.reason, rank) for n in names])

    def _conclude(self, turn: Turn, measured: list[Measured]) -> None:
        # Not at the top: a refused request should not wait for numpy.
        from ..analysis.operators import Context, results_of

        assert self._environment is not None
        point, skipped, blank = turn.task.point, turn.group.skipped, RankResult(rank=0)
        measured += [Measured(name, "skipped", why, blank) for name, why in skipped.items()]
        context = Context(
            self._started_at, self._environment, point.peak_tflops, point.peak_gb_per_s
        )
        self._results += [
            result
            for result in results_of(turn.group, measured, context)
            if turn.only in (None, result.case.variant) or result.case.variant in skipped
        ]
        self._announced = None
        if not self._turns or self._turns[0].task is not turn.task:
            results, self._results, self._started_at = self._results, [], now()
            self._record(turn.task, results)
            self.current = self._turns[0].task if self._turns else turn.task
