"""The kinds of benchmark by name, and the Hydra config groups that they bring."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from ..errors import RequestError
from ..launch.supervisor import Supervisor, Task
from ..results.case import Case
from ..results.records import Result
from ..results.stats import grouped
from ..settings.common import CommonConfig, Local, Nodes, Slurm
from .base import BenchmarkKind, ConfigGroup
from .cases import CaseResults

_CLASSES = (
    "model.kind:ModelBenchmark",
    "emulation.kind:EmulatedBenchmark",
    "operator.kind:OperatorBenchmark",
    "collective.kind:CollectiveBenchmark",
    "script.kind:ScriptBenchmark",
)
_ALL: list[BenchmarkKind[Any]] = [resolve_name(f"{__package__}.{own}")() for own in _CLASSES]
KINDS = {kind.name: kind for kind in _ALL}
# The config groups and keys that choose a workload.
WORKLOADS = tuple(dict.fromkeys(kind.group for kind in _ALL))


def kind_for(config: CommonConfig) -> BenchmarkKind[Any]:
    (kind,) = (kind for kind in _ALL if type(config) is kind.config and kind.takes(config))
    return kind


def kind_of(case: Case) -> BenchmarkKind[Any]:
    if case.kind not in KINDS:
        raise RequestError(
            f"{case.workload} is a benchmark of the kind '{case.kind}', which this release does "
            "not know. Upgrade orchestrator."
        )
    return KINDS[case.kind]


def cases_of(records: Iterable[Result], run: str = "") -> list[CaseResults]:
    by_id = grouped(records, lambda record: record.id)
    return [CaseResults(kind_of(own[0].case), own, run) for own in by_id.values()]


def run_tasks(tasks: Sequence[Task], supervisor: Supervisor) -> None:
    for _, batch in itertools.groupby(tasks, lambda task: (id(task.point), task.replicate)):
        first, *rest = batch
        if first.point.skip:
            supervisor.skip(first, first.point.skip)
        else:
            kind_of(first.case).run([first, *rest], supervisor)
        supervisor.flush()


GROUPS: Mapping[str, ConfigGroup] = {
    **{kind.group: kind.groups[kind.group] for kind in KINDS.values() if kind.groups},
    **{name: group for kind in KINDS.values() for name, group in kind.groups.items()},
    "launcher": ConfigGroup("name", {"local": Local, "nodes": Nodes, "slurm": Slurm}),
}
# What a run has one of, however many cases it has.
RUN_KEYS = ("launcher", "search", "replicates", "dry_run", "out")
