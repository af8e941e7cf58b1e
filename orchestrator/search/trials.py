"""Runs one configuration for a search, and says whether it fits."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ..analysis.units import size
from ..errors import RequestError
from ..launch.supervisor import Supervisor
from ..plan.points import settle_one
from ..plan.render import with_arguments
from ..plan.request import Ask, Request
from ..plan.schema import Config, PrecisionName
from ..plan.seating import Allocation
from ..records.journal import Record
from ..records.point import Point, Task

# A doubled batch then still fits the host, which the kernel would otherwise defend.
HOST_SHARE = 0.4


@dataclass(frozen=True)
class Trial:
    point: Point
    record: Record
    memory_bytes: int | None
    limit_bytes: int | None

    @property
    def too_large(self) -> bool:
        if self.memory_bytes is not None and self.limit_bytes is not None:
            return self.memory_bytes > self.limit_bytes
        return self.record["status"] == "oom"

    @property
    def fits(self) -> bool:
        return self.record["status"] == "ok" and not self.too_large

    def figure(self, objective: str) -> float | None:
        """Of an emulated job, that at the middle of its forecast."""
        summary, case = self.record["summary"], self.point.case
        if objective == "memory":
            return self.memory_bytes
        if not case.emulation:
            return summary["step_ms_mean" if objective == "step_ms" else objective]
        if not (ends := self.forecast(objective)):
            return None
        return statistics.fmean(ends) if objective == "step_ms" else statistics.harmonic_mean(ends)

    def forecast(self, objective: str) -> list[float]:
        """Its low end and its high end, or nothing if there is none."""
        name = objective.removesuffix("_per_device")
        per = 1 if name == objective else self.point.case.world_size
        ends = [self.record["summary"][f"forecast_{name}_{end}"] for end in ("low", "high")]
        return [] if None in ends else [end / per for end in ends]

    @property
    def obstacle(self) -> str:
        """What is the matter with a trial that does not fit."""
        if self.record["status"] == "ok":
            return f"needs {size(self.memory_bytes)}, over the limit of {size(self.limit_bytes)}"
        if self.too_large:
            return "runs out of memory"
        return f"ends as `{self.record['status']}`, and not for lack of memory"


def _pinned(ask: Ask, point: Point) -> Ask:
    case = point.case
    settled: dict[str, Any] = {"device": case.device, "world_size": case.world_size}
    assert isinstance(ask.config, Config)
    settled["precision"] = replace(ask.config.precision, name=cast(PrecisionName, case.precision))
    return replace(ask, config=replace(ask.config, **settled))


class Trials:
    """A trial that has a record is not run again, so a resumed search retraces its steps."""

    def __init__(
        self,
        request: Request,
        points: Sequence[Point],
        allocation: Allocation,
        supervisor: Supervisor,
    ) -> None:
        """`points` are the request's as first planned, so that `auto` never means anything else."""
        assert request.search is not None
        asks = tuple(map(_pinned, request.asks, points))
        self.request, self.settings = replace(request, asks=asks), request.search
        self.done: dict[tuple[str, int], Trial] = {}
        self._allocation, self._supervisor = allocation, supervisor

    def plan(self, ask: Ask, batch_size: int | None) -> Point:
        if batch_size is not None:
            assert isinstance(ask.config, Config)
            arguments = with_arguments(ask.arguments, batch_size=batch_size)
            ask = Ask(arguments, replace(ask.config, batch_size=batch_size))
        return settle_one(ask, self._allocation)

    def batch_sizes(self, ask: Ask, most: int) -> Sequence[int]:
        """All that `ask` allows. At a fixed global batch those are divisors."""
        assert isinstance(ask.config, Config)
        if (total := ask.config.global_batch_size) is None:
            return range(1, most + 1)
        divisors = (rows for rows in range(1, min(total, most) + 1) if total % rows == 0)
        return [rows for rows in divisors if not self.plan(ask, rows).skip]

    def run(self, point: Point, replicate: int = 0) -> Trial:
        key, recorder = (point.case.id, replicate), self._supervisor.recorder
        if key not in self.done:
            if recorder.find(*key) is None:
                if point.case.device == "cpu" and self._goes_by_memory:
                    # A process never gives back all the memory of an earlier trial.
                    self._supervisor.dismiss_workers()
                self._supervisor.run([Task(point, point.groups[0], replicate)])
            record = recorder.find(*key)
            assert record is not None
            if record.get("interpreted"):
                raise RequestError(
                    "A search goes by time and memory, which Triton's interpreter does not give. "
                    "Unset TRITON_INTERPRET."
                )
            self.done[key] = Trial(point, record, self._memory(record), self._limit(point))
        return self.done[key]

    @property
    def _goes_by_memory(self) -> bool:
        limited = self.settings.memory_limit_gib is not None
        return limited or getattr(self.settings, "objective", None) == "memory"

    def _memory(self, record: Record) -> int | None:
        """The peak of any rank at any time, since a job must also get through its set-up."""
        if record["status"] != "ok":
            return None
        if record["case"]["device"] != "cpu" and self.settings.memory == "reserved":
            return record["summary"]["peak_reserved_bytes"]
        timed = (
            "peak_allocated_bytes" if record["case"]["device"] != "cpu" else "peak_resident_bytes"
        )
        return max(
            rank[name] or 0 for rank in record["ranks"] for name in (timed, "setup_peak_bytes")
        )

    def _limit(self, point: Point) -> int | None:
        if self.settings.memory_limit_gib is not None:
            return int(self.settings.memory_limit_gib * 2**30)
        if point.case.device != "cpu":
            return None
        ranks = self._allocation.seats(False, point.case.processes)[0].local_ranks
        return int(HOST_SHARE * self._allocation.machine.memory_bytes / ranks)
