"""How long the rest of a run will take, judged by the tasks of the same kind so far."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ..plan.schedule import Need
from ..records.point import Task


class Remaining:
    def __init__(self, tasks: Sequence[Task], clock: Callable[[], float] = time.monotonic) -> None:
        real = [task for task in tasks if not task.point.skip]
        self._left = Counter(map(_kind, real))
        self._starts_left = len(list(itertools.groupby(Need.of(t.case, t.replicate) for t in real)))
        self._counts: Counter[object] = Counter()
        self._seconds: defaultdict[object, float] = defaultdict(float)
        self._need: Need | None = None
        self._starts, self._starting_s, self._task_s = 0, 0.0, 0.0
        self._clock, self._ticked_at = clock, clock()

    def tick(self, starting: bool) -> None:
        """The time since the last call went into starting workers, or into the present task."""
        now = self._clock()
        elapsed_s, self._ticked_at = now - self._ticked_at, now
        self._starting_s += elapsed_s * starting
        self._task_s += elapsed_s * (not starting)

    def finish(self, task: Task) -> None:
        if task.point.skip:
            return
        self.tick(starting=False)
        kind, need = _kind(task), Need.of(task.case, task.replicate)
        self._left[kind] -= 1
        self._counts[kind] += 1
        self._seconds[kind], self._task_s = self._seconds[kind] + self._task_s, 0.0
        if need != self._need:
            self._need, self._starts, self._starts_left = (
                need,
                self._starts + 1,
                self._starts_left - 1,
            )

    def left_s(self) -> float | None:
        """None until one task has finished."""
        if not self._counts:
            return None
        usual_s = sum(self._seconds.values()) / self._counts.total()
        work_s = sum(
            count * (self._seconds[kind] / self._counts[kind] if self._counts[kind] else usual_s)
            for kind, count in self._left.items()
        )
        return max(0.0, work_s - self._task_s) + self._starts_left * self._starting_s / self._starts


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _kind(task: Task) -> object:
    return task.case.workload, task.case.executor, task.group.variants
