"""What a kind of benchmark provides, from its config to its charts.

A kind's `kind.py` is imported by every command, so it imports neither torch nor pandas at the top.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from ..display.charts import Chart
from ..launch.placement import Allocation
from ..launch.protocol import WorkerSpec
from ..launch.supervisor import CaseReport, Supervisor, Task
from ..results.case import Case
from ..results.metrics import GATED, TIME
from ..results.plan import Point
from ..results.records import Result
from ..settings.common import CommonConfig
from ..settings.parser import without_flags
from .labels import Settings, flat_settings
from .presets import preset_of

if TYPE_CHECKING:
    from .cases import CaseResults, Cases
    from .ranking import Ranking, ReportCases

Config = TypeVar("Config", bound=CommonConfig)
# A config without `auto`, and its cases.
Planned = tuple[Config, Point]
_REQUIRED = ("name", "noun", "config", "group", "groups", "worker", "time_metric")


@dataclass(frozen=True)
class ConfigGroup:
    """A Hydra config group. The value of its key `tag` picks the dataclass that describes it."""

    tag: str
    specs: Mapping[str, type[Any]]


class BenchmarkKind(ABC, Generic[Config]):
    # As a case stores it, and as messages say it: "an operator".
    name: ClassVar[str]
    noun: ClassVar[str]
    config: type[Config]
    # The group or plain key that chooses the workload, and all groups that the kind brings.
    group: ClassVar[str]
    groups: ClassVar[Mapping[str, ConfigGroup]]
    # The module whose `serve(channel)` each rank runs.
    worker: ClassVar[str]
    # The metric that its speed goes by, what that is called, and what one timed unit is.
    time_metric: ClassVar[str]
    time_name: ClassVar[str] = "time"
    step_name: ClassVar[str] = "step"
    # Settings that every label shows, and values that go without saying.
    label_keys: ClassVar[tuple[str, ...]] = ()
    unsaid: ClassVar[tuple[tuple[str, str], ...]] = ()
    # Fields of a Case that mean nothing to it.
    unused_fields: ClassVar[tuple[str, ...]] = (
        "strategy", "executor", "shape", "grad_accum", "phase", "precision",
    )  # fmt: skip

    def __init__(self) -> None:
        if absent := [name for name in _REQUIRED if not hasattr(self, name)]:
            raise TypeError(f"{type(self).__name__} lacks {', '.join(absent)}.")
        if self.time_metric not in GATED[TIME.name]:
            raise TypeError(f"{self.time_metric} is no metric with the gate TIME.")

    # Planning

    def takes(self, config: Config) -> bool:
        """Tells apart the kinds that share a config class."""
        return True

    @abstractmethod
    def preview(self, config: Config) -> tuple[list[str], list[str]]:
        """A line for each case, and notes. It refuses what no machine could run."""

    def count(self, config: Config) -> int:
        """The number of lines of `preview`, with the same refusals."""
        return len(self.preview(config)[0])

    @abstractmethod
    def plan(self, config: Config, allocation: Allocation) -> Planned[Config]:
        """Raises Infeasible if the config cannot run here."""

    @abstractmethod
    def skipped_case(self, config: Config, allocation: Allocation) -> Case:
        """The case of an infeasible config, for the record that says so."""

    def torch_functions(self, config: Config) -> list[str]:
        """Names that the config gives and that torch must have. Only a worker's node can tell."""
        return []

    def user_files(self, config: Config) -> list[str]:
        """The files, as typed, that every rank reads and that must be the same on every node."""
        return []

    def worker_spec(self, case: Case, replicate: int) -> WorkerSpec:
        return WorkerSpec(
            module=self.worker,
            device=case.device,
            world_size=case.processes,
            env=tuple((case.env or {}).items()),
            file=case.file,
            replicate=replicate,
        )

    def overrides(self, case: Case) -> dict[str, Any]:
        """Keys to set, or with None to drop, in a command that runs only this case's group."""
        return {}

    def preview_task(self, task: Task) -> list[str]:
        return [" ".join(without_flags(task.arguments))]

    # Running

    def run(self, tasks: Sequence[Task], supervisor: Supervisor) -> None:
        """Runs and records one replicate of one point."""
        for task in tasks:
            report = supervisor.measure(task)
            supervisor.record(task, [report.failed() if report.failure else self.summarise(report)])
            supervisor.flush()

    def summarise(self, report: CaseReport) -> Result:
        """The record of a case whose ranks were measured. Needed unless `run` does without."""
        raise NotImplementedError(f"{type(self).__name__} lacks summarise.")

    # Reading results

    def settings(self, case: Case) -> dict[str, str]:
        return flat_settings(case, self.group, self.unused_fields)

    def shown_settings(self, case: Case, typed: Settings) -> Settings:
        """For people: those of `settings` whose stored value would mislead or say nothing."""
        return {}

    def changed_settings(self, case: Case, settings: Settings, typed: Settings) -> dict[str, str]:
        """The options that differ from their group's preset.

        A workload's are compared with a built-in preset, wherever they were set. Other groups
        derive some options from the rest of the config, so there only the typed ones count.
        """
        changed: dict[str, str] = {}
        for group, spec in self.groups.items():
            if group not in settings or group in self.unused_fields:
                continue
            preset = preset_of(group, settings[group], spec.tag, spec.specs)
            own = {k: settings[k] for k in typed if k in settings and k.startswith(f"{group}.")}
            if group == self.group and preset.values:
                nulls = {f"{group}.{k}": "null" for k, v in case.workload_args.items() if v is None}
                known = {**preset.values, **preset.defaults, **nulls}
                own = {key: settings.get(key, value) for key, value in known.items()} | own
            changed |= {key: value for key, value in own.items() if value != preset.values.get(key)}
        return {key: value for key, value in changed.items() if key not in self.label_keys}

    def memory_metric(self, case: Case) -> str:
        return "peak_resident_bytes" if case.device == "cpu" else "peak_allocated_bytes"

    @abstractmethod
    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        """Lines for the terminal. `columns.case_table` makes them for any kind."""

    def lone_table(self, case: CaseResults, columns: Sequence[str] | None) -> list[str]:
        """For a run of one launch of one case."""
        return self.table([case], columns)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        """What the report opens with. `cases` are this kind's that have a time."""
        return ()

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        return ()


def plain_case(kind: str, config: CommonConfig | None, **fields: Any) -> Case:
    """A case without a model. The fields that every record has get neutral values."""
    neutral: dict[str, Any] = {
        "strategy": "single", "executor": "eager", "phase": "forward", "world_size": 1,
        "precision": "fp32", "dtype": "auto", "shape": None, "warmup": None, "steps": None,
        "seed": 0,
    }  # fmt: skip
    if config is not None:
        neutral |= {"device": config.device, "seed": config.seed, "env": config.env}
    return Case(kind=kind, **neutral | fields)
