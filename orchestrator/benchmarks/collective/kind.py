"""Collective benchmarks as a BenchmarkKind."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...display.charts import Chart
from ...display.tables import paragraphs
from ...display.text import amount, joined
from ...launch.placement import Allocation
from ...launch.protocol import WorkerSpec
from ...launch.supervisor import CaseReport
from ...results.case import Case
from ...results.records import Result
from ...settings.network import NETWORKS
from ...settings.parser import env_arguments
from ...workloads.collectives.specs import CollectiveSpec
from ..base import BenchmarkKind, ConfigGroup, Planned
from ..cases import Cases
from ..columns import differing_in
from ..ranking import Ranking, ReportCases
from . import plan
from .plan import CollectiveConfig, size_bytes
from .report import best_bandwidths, bus_bandwidth, collective_table, link_matrix
from .summary import collective_warnings, summarise_collective
from .verdict import comparison_warnings, find_faults, verdict_lines


class CollectiveBenchmark(BenchmarkKind[CollectiveConfig]):
    name = "collective"
    noun = "a collective"
    config = CollectiveConfig
    group = "collective"
    groups = {
        "collective": ConfigGroup("family", {"collective": CollectiveSpec}),
        "network": ConfigGroup("name", NETWORKS),
    }
    worker = f"{__package__}.worker"
    time_metric = "step_ms_mean"
    label_keys = ("size", "dtype")

    def preview(self, config: CollectiveConfig) -> tuple[list[str], list[str]]:
        """A default that depends on the device is shown as on a GPU."""
        cases = [group.case for group in plan.plan_collective(config)[1].groups]
        start = f"collective={cases[0].workload} collective.span={config.collective.span}"
        end = [f"device={config.device} world_size={config.world_size}", *env_arguments(config.env)]
        return [joined(start, f"bytes={size_bytes(c)} dtype={c.dtype}", *end) for c in cases], []

    def plan(self, config: CollectiveConfig, allocation: Allocation) -> Planned[CollectiveConfig]:
        return plan.plan_collective(config, allocation)

    def skipped_case(self, config: CollectiveConfig, allocation: Allocation) -> Case:
        return plan.blank_case(plan.on_hardware(config, allocation))

    def worker_spec(self, case: Case, replicate: int) -> WorkerSpec:
        return replace(super().worker_spec(case, replicate), logs_nccl=case.device == "cuda")

    def overrides(self, case: Case) -> dict[str, Any]:
        return {"sizes": [size_bytes(case)], "dtypes": [case.dtype]} if case.shape else {}

    def summarise(self, report: CaseReport) -> Result:
        case, ranks = report.task.case, report.ranks
        summary = summarise_collective(case, ranks, (point := report.task.point).peak_tflops)
        faults = find_faults(case, ranks, summary, point.expected)
        summary = summary.replace(faults=faults, gated=point.gate or None)
        cores = report.environment["cores"]
        warnings = [*collective_warnings(case, ranks, summary, cores)]
        return report.result(
            summary, [*warnings, *comparison_warnings(case, ranks, point.expected)]
        )

    def settings(self, case: Case) -> dict[str, str]:
        size = {"size": amount(size_bytes(case)).replace(" ", "")} if size_bytes(case) else {}
        return super().settings(case) | size

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        tables = (collective_table(own, cases) for own in differing_in(cases, "size", "dtype"))
        return paragraphs([*tables, verdict_lines([own for case in cases for own in case.records])])

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        return best_bandwidths(cases)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        return [bus_bandwidth(cases), link_matrix(cases, page)]
