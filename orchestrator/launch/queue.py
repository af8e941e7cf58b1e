"""Runs the groups of an operator benchmark. A fault costs a worker, and no other group's result."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..plan.opplan import OpPlan, plan_operator
from ..plan.opschema import OpConfig
from ..records import folder
from ..records.group import Group, Measured
from ..records.machine import Machine
from ..records.result import Failure, RankResult
from . import environment, torchrun
from .run import Outcome, Recorder, open_folder
from .scratch import Job, Scratch, new_scratch
from .watch import Limits, watch

OnGroups = Callable[[int, int, bool], None]


@dataclass(frozen=True)
class Task:
    """After a fault a group's members rerun one by one, each beside the reference if that is timed.

    `only` is then the member whose result counts.
    """

    group: Group
    only: str | None = None
    reference: str | None = None


class Queue:
    def __init__(self, plan: OpPlan, machine: Machine, on_progress: OnGroups) -> None:
        # Not at the top: a refused request should not wait for numpy.
        from ..analysis.operators import Context

        config, first = plan.config, plan.groups[0].case
        code = environment.describe_code(first)
        self.path, started_at = open_folder(config, plan.cases())
        self.recorder = Recorder(self.path)
        self.tasks = deque(Task(group) for group in plan.groups)
        self._plan, self._on_progress = plan, on_progress
        self._describe = lambda variables: environment.describe(
            first, machine, [RankResult(rank=0, host=machine.host)], code, variables
        )
        self._context = Context(
            started_at, self._describe(None), config.peak_tflops, config.peak_gb_per_s
        )
        self._done, self._started = 0, False
        # The variants and the reference of the group that the worker is on.
        self._announced: tuple[list[str], str] | None = None

    def work(self, agent: torchrun.Torchrun, scratch: Scratch, cores: int) -> None:
        """Has one worker take tasks until there are none, or until it fails."""
        config, groups = self._plan.config, tuple(task.group for task in self.tasks)
        scratch.stream.touch()
        agent.start(Job(groups[0].case, str(self.path.absolute()), False, groups=groups), cores)
        self._started, self._announced = False, None
        with scratch.stream.open("rb") as stream:
            pending = bytearray()

            def read(states: Sequence[Any] = ()) -> None:
                pending.extend(stream.read())
                *lines, rest = pending.split(b"\n")
                pending[:] = rest
                for line in lines:
                    self._take(json.loads(line))
                self.recorder.flush()
                compiling = any(state.reading.compiling for state in states)
                self._on_progress(self._done, self._done + len(self.tasks), compiling)

            limits = Limits(config.timeout_s, config.compile_timeout_s, for_each_step=True)
            try:
                failure = watch(agent, limits, read)
            finally:
                read()
        if failure is None:
            agent.finish()
        elif self.tasks:
            self._recover(failure)
            self.recorder.flush()

    def _take(self, message: dict[str, Any]) -> None:
        if "variables" in message:
            self._started = True
            self._context = replace(self._context, environment=self._describe(message["variables"]))
        elif "variants" in message:
            self._announced = message["variants"], message["reference"]
        else:
            self._record(self.tasks.popleft(), list(map(Measured.from_json, message["measured"])))

    def _record(self, task: Task, measured: list[Measured]) -> None:
        from ..analysis.operators import results_of

        blank = RankResult(rank=0)
        measured += [
            Measured(name, "skipped", why, blank) for name, why in task.group.skipped.items()
        ]
        for result in results_of(task.group, measured, self._context):
            if (
                task.only in (None, result.case.variant)
                or result.case.variant in task.group.skipped
            ):
                self.recorder.add(result)
        self._done, self._announced = self._done + 1, None

    def _recover(self, failure: Failure) -> None:
        if not self._started:
            # Starting again would only fail again, once for every group.
            while self.tasks:
                self._fail(self.tasks.popleft(), failure)
            return
        task = self.tasks.popleft()
        if self._announced is None or task.only is not None or len(self._announced[0]) < 2:
            self._fail(task, failure)
        else:
            names, reference = self._announced
            for number, name in reversed(list(enumerate(names))):
                pair = tuple(dict.fromkeys([*([reference] if reference in names else []), name]))
                skipped = task.group.skipped if number == 0 else {}
                group = replace(task.group, variants=pair, skip_variants=(), skipped=skipped)
                self.tasks.appendleft(Task(group, name, reference))
        if task.only is not None and task.only == task.reference:
            reason = f"The reference, {task.reference}, failed."
            while self.tasks and self.tasks[0].only and self.tasks[0].group.case == task.group.case:
                self._fail(self.tasks.popleft(), Failure("skipped", reason))

    def _fail(self, task: Task, failure: Failure) -> None:
        known = self._announced[0] if self._announced else task.group.variants
        names: Sequence[str | None] = [task.only] if task.only or known is None else known
        self._record(
            task, [Measured(n, failure.status, failure.reason, RankResult(rank=0)) for n in names]
        )


def supervise_operator(config: OpConfig, on_progress: OnGroups) -> Outcome:
    folder.check_free(config.out)
    queue = None
    while queue is None or queue.tasks:
        function = getattr(config.op, "function", None) if config.op.family == "pointwise" else None
        with new_scratch() as scratch, torchrun.started(scratch, config.device, function) as agent:
            machine = agent.machine()
            if queue is None:
                plan = plan_operator(config, machine)
                queue = Queue(plan, machine, on_progress)
            queue.work(agent, scratch, machine.cores)
    return queue.recorder.outcome(plan.notes)
