"""Shows on standard error how far a run is."""

import itertools
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..display.text import printable
from ..launch.blame import RankState
from ..launch.protocol import WorkerSpec
from ..launch.supervisor import Listener, Task
from ..measure.heartbeat import Stage
from ..results.files import to_json
from ..results.records import FAILURES, Result

BAR_WIDTH = 20
LOG_EVERY_S = 15.0


class Progress(Listener):
    """One line that is redrawn on a terminal; in a log, a line for each stage and now and then."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._began = self._burning_since = self._shown_at = time.monotonic()
        self._stage = self._line = ""
        self._remaining: Remaining | None = None
        self._done = self._total = self._failed = 0

    def planned(self, tasks: Sequence[Task], done: int) -> None:
        self._remaining, self._done, self._total = Remaining(tasks), done, done + len(tasks)
        if done:
            self.say(f"{done} of {self._total} are done already.")

    def moved(self, task: Task, states: Sequence[RankState]) -> None:
        behind = min((state.reading for state in states), key=lambda r: (r.stage, r.step))
        compiling = any(state.reading.compiling for state in states)
        stage = "compiling" if compiling else Stage(min(behind.stage, Stage.GATHERING)).label
        if self._remaining is not None:
            self._remaining.tick(starting=behind.stage == Stage.START_UP)
        if behind.stage != Stage.BURN_IN:
            self._burning_since = time.monotonic()
        if behind.stage == Stage.BURN_IN and (duration_s := task.case.duration_s):
            done_s = min(time.monotonic() - self._burning_since, duration_s)
            left = f" s, about {_roughly(duration_s - done_s)} left"
            self.show(stage, int(done_s), round(duration_s), left)
        elif self._total == 1 and behind.stage != Stage.OPERATOR:
            case = task.case
            totals = {Stage.WARM_UP.label: case.warmup, Stage.TIMED_STEPS.label: case.steps}
            if behind.stage < Stage.GATHERING:
                self.show(stage, behind.step, totals.get(stage) or 0)
        else:
            self._count("" if stage == Stage.OPERATOR.label else stage)

    def finished(self, task: Task, statuses: Sequence[str]) -> None:
        self._done += 1
        self._failed += any(status in FAILURES for status in statuses)
        if self._remaining is not None:
            self._remaining.finish(task)
        if self._total != 1:
            self._count("")

    def show(self, stage: str, step: int = 0, total: int = 0, remark: str = "") -> None:
        now = time.monotonic()
        line = f"[{now - self._began:4.0f} s] {stage}" + (f" {step}/{total}" if total else "")
        if self._terminal and total:
            line += " [" + ("#" * (BAR_WIDTH * step // total)).ljust(BAR_WIDTH) + "]"
        line += remark
        if self._terminal:
            line = line[: shutil.get_terminal_size().columns - 1]
            if line != self._line:
                self._write(f"\r{line.ljust(len(self._line))}")
        elif stage != self._stage or now - self._shown_at >= LOG_EVERY_S:
            self._write(line + "\n")
            self._shown_at = now
        self._stage, self._line = stage, line

    def say(self, text: str) -> None:
        self.clear()
        self._write(printable(text) + "\n")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def rescue(self, records: Sequence[Result]) -> None:
        self.say("These records could not be written, and follow so that they are not lost.")
        with suppress(OSError):
            print(*map(to_json, records), sep="\n", flush=True)

    def clear(self) -> None:
        if self._terminal and self._line:
            self._write(f"\r{' ' * len(self._line)}\r")
        self._line = ""

    def _count(self, stage: str) -> None:
        left_s = self._remaining.left_s() if self._remaining else None
        remarks = (
            not self._remaining and f"{self._done} done",
            left_s and f"about {_roughly(left_s)} left",
            self._failed and f"{self._failed} failed",
            self._terminal and stage,
        )
        remark = "".join(f", {own}" for own in remarks if own)
        self.show("done" if self._remaining else "trials", self._done, self._total, remark)

    def _write(self, text: str) -> None:
        # A reader that has gone away is no reason to lose the measurement.
        with suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)


class Remaining:
    def __init__(self, tasks: Sequence[Task], clock: Callable[[], float] = time.monotonic) -> None:
        real = [task for task in tasks if not task.point.skip]
        self._left = Counter(map(_kind, real))
        self._all_starts = len(list(itertools.groupby(t.workers for t in real)))
        self._counts: Counter[object] = Counter()
        self._seconds: defaultdict[object, float] = defaultdict(float)
        self._workers: WorkerSpec | None = None
        self._starts, self._starting_s, self._task_s = 0, 0.0, 0.0
        self._clock, self._ticked_at = clock, clock()

    def tick(self, starting: bool) -> None:
        """The time since the last call went into starting workers, or into the present task."""
        now = self._clock()
        elapsed_s, self._ticked_at = now - self._ticked_at, now
        if starting:
            self._starting_s += elapsed_s
        else:
            self._task_s += elapsed_s

    def finish(self, task: Task) -> None:
        if task.point.skip:
            return
        self.tick(starting=False)
        kind, workers = _kind(task), task.workers
        self._left[kind] -= 1
        self._counts[kind] += 1
        self._seconds[kind], self._task_s = self._seconds[kind] + self._task_s, 0.0
        if workers != self._workers:
            self._workers, self._starts = workers, self._starts + 1

    def left_s(self) -> float | None:
        """None until one task has finished."""
        if not self._counts:
            return None
        usual_s = sum(self._seconds.values()) / self._counts.total()
        work_s = sum(
            count * (self._seconds[kind] / self._counts[kind] if self._counts[kind] else usual_s)
            for kind, count in self._left.items()
        )
        starting_s = (self._all_starts - self._starts) * self._starting_s / self._starts
        return max(0.0, work_s - self._task_s) + starting_s


def _roughly(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _kind(task: Task) -> object:
    return task.case.workload, task.case.executor, task.group.variants
