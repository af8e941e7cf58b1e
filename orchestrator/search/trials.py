"""Runs one configuration for a search, and says whether it fits."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..benchmarks.emulation.arithmetic import room_bytes, trial_s
from ..benchmarks.emulation.ranking import estimate
from ..benchmarks.model.config import Best, ModelConfig
from ..benchmarks.registry import kind_of, run_tasks
from ..display.text import size
from ..errors import RequestError
from ..launch.supervisor import Supervisor
from ..plan.request import Request, RequestedPoint
from ..plan.schedule import plan_point, point_tasks
from ..results.case import Case
from ..results.plan import Point
from ..results.records import Result
from ..settings.parser import with_arguments

# A doubled batch then still fits the host, which the kernel would otherwise defend.
HOST_SHARE = 0.4


def metric_of(objective: str) -> str:
    return "step_ms_mean" if objective == "step_ms" else objective


@dataclass(frozen=True)
class Trial:
    point: Point
    record: Result
    memory_bytes: int | None
    limit_bytes: int | None

    @property
    def too_large(self) -> bool:
        if self.memory_bytes is not None and self.limit_bytes is not None:
            return self.memory_bytes > self.limit_bytes
        return self.record.status == "oom"

    @property
    def fits(self) -> bool:
        return self.record.status == "ok" and not self.too_large

    @property
    def obstacle(self) -> str:
        """What is the matter with a trial that does not fit."""
        if self.record.status == "ok":
            return f"needs {size(self.memory_bytes)}, over the limit of {size(self.limit_bytes)}"
        if self.too_large:
            return "runs out of memory"
        return f"ends as `{self.record.status}`, and not for lack of memory"

    def value(self, objective: str) -> float | None:
        """Of an emulated job, its forecast."""
        if objective == "memory":
            return self.memory_bytes
        if not self.point.case.emulation:
            return self.record.summary.value(metric_of(objective))
        name = objective.removesuffix("_per_device")
        whole = estimate(self.record.summary, name)
        return whole and whole / (1 if name == objective else self.point.case.world_size)


class _Duration(NamedTuple):
    guessed_s: float
    real_s: float
    completed: bool


def _guess_s(point: Point) -> float:
    return (trial_s(point.case) if point.case.emulation else None) or 1.0


def _pinned(requested: RequestedPoint, point: Point) -> RequestedPoint:
    config: Any = requested.config
    config = replace(config, device=point.case.device, world_size=point.case.world_size)
    precision = replace(config.precision, name=point.case.precision)
    return replace(requested, config=replace(config, precision=precision))


class Trials:
    """A trial that has a record is not run again, so a resumed search retraces its steps."""

    def __init__(self, request: Request, points: Sequence[Point], supervisor: Supervisor) -> None:
        """`points` are the request's as first planned, so that `auto` never means anything else."""
        assert request.search is not None
        pinned = tuple(map(_pinned, request.points, points))
        self.request, self.settings = replace(request, points=pinned), request.search
        self.done: dict[tuple[str, int], Trial] = {}
        self._allocation, self._supervisor = supervisor.allocation, supervisor
        self._began, self._durations = time.monotonic(), list[_Duration]()

    def exceeds_memory(self, point: Point, needed: Callable[[Case], int]) -> bool:
        """Of an emulation, by arithmetic."""
        gpus = self._allocation.machine.gpus if point.case.device == "cuda" else ()
        limits = [*filter(None, [self._limit(point)]), *(gpu.memory_bytes for gpu in gpus)]
        return bool(point.case.emulation and limits) and needed(point.case) > min(limits)

    def has_time_for(self, points: Sequence[Point]) -> bool:
        """The first trial always runs. Guesses are scaled by what those so far really took."""
        budget_s, spent_s = getattr(self.settings, "budget_s", None), time.monotonic() - self._began
        if budget_s is None or not self._durations:
            return True
        # One that ran out of memory has ended early, and says little about the next.
        known = [own for own in self._durations if own.completed] or self._durations
        pace = sum(own.real_s for own in known) / sum(own.guessed_s for own in known)
        return spent_s + pace * sum(map(_guess_s, points)) <= budget_s

    def has_record(self, point: Point) -> bool:
        return self._supervisor.recorder.find(point.case.id, 0) is not None

    def plan(self, requested: RequestedPoint, batch_size: int | None) -> Point:
        if batch_size is not None:
            assert isinstance(requested.config, ModelConfig)
            arguments = with_arguments(requested.arguments, batch_size=batch_size)
            requested = RequestedPoint(arguments, replace(requested.config, batch_size=batch_size))
        return plan_point(requested, self._allocation)

    def batch_sizes(self, requested: RequestedPoint, most: int) -> Sequence[int]:
        """All that `requested` allows. At a fixed global batch those are divisors."""
        assert isinstance(requested.config, ModelConfig)
        if (total := requested.config.global_batch_size) is None:
            return range(1, most + 1)
        divisors = (batch for batch in range(1, min(total, most) + 1) if total % batch == 0)
        return [batch for batch in divisors if not self.plan(requested, batch).skip]

    def run(self, point: Point, replicate: int = 0) -> Trial:
        key, recorder = (point.case.id, replicate), self._supervisor.recorder
        if key not in self.done:
            began = time.monotonic()
            if is_new := recorder.find(*key) is None:
                if point.case.device == "cpu" and self._goes_by_memory:
                    # A process never gives back all the memory of an earlier trial.
                    self._supervisor.pool.end(clean=True)
                run_tasks(point_tasks(point, replicate), self._supervisor)
            record = recorder.find(*key)
            assert record is not None
            if is_new:
                real_s = time.monotonic() - began
                self._durations.append(_Duration(_guess_s(point), real_s, record.status == "ok"))
            if record.interpreted:
                raise RequestError(
                    "A search goes by time and memory, which Triton's interpreter does not give. "
                    "Unset TRITON_INTERPRET."
                )
            self.done[key] = Trial(point, record, self._memory(record), self._limit(point))
        return self.done[key]

    @property
    def _goes_by_memory(self) -> bool:
        limited = self.settings.memory_limit_gib is not None
        return limited or (isinstance(self.settings, Best) and self.settings.objective == "memory")

    def _memory(self, record: Result) -> int | None:
        """The peak of any rank at any time, since a job must also get through its set-up."""
        if record.status != "ok":
            return None
        if record.case.device != "cpu" and self.settings.memory == "reserved":
            return record.summary.peak_reserved_bytes
        timed = record.summary.value(kind_of(record.case).memory_metric(record.case))
        return max(timed or 0, *(rank.setup_peak_bytes or 0 for rank in record.ranks))

    def _limit(self, point: Point) -> int | None:
        if self.settings.memory_limit_gib is not None:
            return int(self.settings.memory_limit_gib * 2**30)
        if point.case.device != "cpu":
            return room_bytes(point.case)
        ranks = self._allocation.place(False, point.case.processes)[0].local_ranks
        return int(HOST_SHARE * self._allocation.machine.memory_bytes / ranks)
