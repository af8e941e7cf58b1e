"""Operator benchmarks as a BenchmarkKind."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

from ...display.charts import Chart, Styles
from ...display.tables import paragraphs
from ...display.text import joined
from ...launch.monitor import Timeouts
from ...launch.placement import Allocation
from ...launch.supervisor import Supervisor, Task
from ...results.case import Case
from ...results.plan import Point
from ...results.records import Membership, Result
from ...results.warnings import warning
from ...settings.parser import env_arguments, show
from ...settings.training import PRECISION_SPECS
from ...workloads.ops.specs import FAMILIES, PointwiseSpec
from ..base import BenchmarkKind, ConfigGroup
from ..cases import Cases
from ..columns import differing_in
from ..ranking import Ranking, ReportCases
from . import plan
from .config import DEFAULT_COLUMNS, OperatorConfig, Timer, TimerName
from .queue import run_groups
from .report import latency, rank_variants, roofline
from .table import operator_table


class OperatorBenchmark(BenchmarkKind[OperatorConfig]):
    name = "operator"
    noun = "an operator"
    config = OperatorConfig
    group = "op"
    groups = {
        "op": ConfigGroup("family", FAMILIES),
        "precision": ConfigGroup("name", PRECISION_SPECS),
        "timer": ConfigGroup("name", dict.fromkeys(get_args(TimerName), Timer)),
    }
    worker = f"{__package__}.worker"
    time_metric = "step_ms_median"
    step_name = "call"
    label_keys = ("op.path", "op.function", "phase", "shape", "dtype", "variant")
    unsaid = (("phase", "forward"), ("precision", "fp32"))
    unused_fields = ("strategy", "executor", "world_size", "grad_accum")

    def preview(self, config: OperatorConfig) -> tuple[list[str], list[str]]:
        _, point = plan.plan_operator(config)
        return [_line(case) for group in point.groups for case in group.cases()], list(point.notes)

    def count(self, config: OperatorConfig) -> int:
        return sum(len(group.members) for group in plan.plan_operator(config)[1].groups)

    def plan(self, config: OperatorConfig, allocation: Allocation) -> tuple[OperatorConfig, Point]:
        return plan.plan_operator(config, allocation.machine)

    def skipped_case(self, config: OperatorConfig, allocation: Allocation) -> Case:
        return plan.blank_case(config)

    def torch_functions(self, config: OperatorConfig) -> list[str]:
        op = config.op
        return [op.function] if isinstance(op, PointwiseSpec) and op.family == "pointwise" else []

    def overrides(self, case: Case) -> dict[str, Any]:
        if case.shape is None:
            return {}
        dtypes = None if case.dtype == "auto" else [case.dtype]
        return {"shapes": [case.shape], "shapes_file": None, "dtypes": dtypes}

    def preview_task(self, task: Task) -> list[str]:
        return list(map(_line, task.group.cases()))

    def run(self, tasks: Sequence[Task], supervisor: Supervisor) -> None:
        def record(task: Task, results: Sequence[Result]) -> None:
            group = Membership(id=task.group.id, members=[result.id for result in results])
            if any(
                result.summary.reference == result.case.variant is not None
                and supervisor.recorder.find(result.id, task.replicate)
                for result in results
            ):
                text = "The speed-up is over another launch of the reference than the one shown."
                results = [result.warned(warning("other_reference", text)) for result in results]
            supervisor.record(task, [result.replace(group=group) for result in results])

        point = tasks[0].point
        timeouts = Timeouts(point.timeout_s, point.compile_timeout_s, for_each_step=True)
        run_groups(tasks, supervisor, timeouts, record)

    def memory_metric(self, case: Case) -> str:
        return "extra_host_bytes" if case.device == "cpu" else "extra_device_bytes"

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        alike = differing_in(cases, "shape", "dtype", "variant")
        return paragraphs(operator_table(own, columns or DEFAULT_COLUMNS) for own in alike)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        return rank_variants(cases)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        return latency(cases, Styles()), roofline(cases)


def _line(case: Case) -> str:
    fields = {
        "op": case.workload, "shape": case.shape, "dtype": case.dtype,
        "variant": case.variant or "auto", "phase": case.phase, "device": case.device,
        "timer": (case.timer or {})["name"],
    }  # fmt: skip
    return joined(*(f"{key}={show(own)}" for key, own in fields.items()), *env_arguments(case.env))
