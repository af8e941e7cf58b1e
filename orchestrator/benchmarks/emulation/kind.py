"""Emulation as a BenchmarkKind: a model benchmark with emulate=true."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...display.charts import Chart
from ...display.text import MISSING, joined, number, plural
from ...errors import RequestError, refuse
from ...launch.placement import Allocation
from ...launch.supervisor import CaseReport
from ...results.case import Case
from ...results.metrics import METRICS
from ...results.plan import CaseGroup, Point
from ...results.records import Result
from ...settings.parser import given
from ..cases import CaseResults, Cases
from ..model.config import Best, ModelConfig
from ..model.kind import ModelBenchmark
from ..model.plan import StepCounts
from ..model.ranking import rank_models, rate_metric, unit_of
from ..model.table import breakdown_rows, model_table, peak_of
from ..ranking import Headline, Ranking, ReportCases
from . import network

# An emulated job is a large one, whose steps take seconds.
STEPS, HUGE_MODEL_STEPS, HUGE_PARAMETERS = StepCounts(2, 5), StepCounts(1, 3), 20_000_000_000
# torch lists the ranks of every group, which takes minutes beyond this.
MAX_RANKS = 32_768


class EmulatedBenchmark(ModelBenchmark):
    name = "emulation"
    worker = f"{__package__}.worker"
    time_metric = "compute_ms"
    time_name = "compute"

    def takes(self, config: ModelConfig) -> bool:
        return config.emulate

    def preview(self, config: ModelConfig) -> tuple[list[str], list[str]]:
        goal = config.search.objective if isinstance(config.search, Best) else "memory"
        if goal != "memory" and f"forecast_{goal.removesuffix('_per_device')}_low" not in METRICS:
            raise RequestError(f"An emulation has no forecast of search.objective={goal}.")
        if goal != "memory" and not network.is_described(config.network):
            raise RequestError(
                f"search.objective={goal} needs a forecast, and so a network. Add "
                "network.results=DIR, or network.intra_gb_per_s and network.inter_gb_per_s."
            )
        found = super().preview(config)
        refuse(_conflicts(config))
        network.describe(config.network, config.device, given(config.world_size))
        return found

    def plan(self, config: ModelConfig, allocation: Allocation) -> tuple[ModelConfig, Point]:
        # Before world_size=auto would become the number of devices here.
        refuse(_conflicts(config))
        config, point = super().plan(config, allocation)
        emulation = network.describe(config.network, config.device, point.case.world_size)
        point = point.replace(groups=(CaseGroup(self._emulated(point.case, emulation)),))
        return config, point.warned(*network.warnings(config.network, config.device))

    def skipped_case(self, config: ModelConfig, allocation: Allocation) -> Case:
        unknown = {"ranks_per_node": None, "network": None}
        return self._emulated(super().skipped_case(config, allocation), unknown)

    def _emulated(self, case: Case, emulation: dict[str, Any]) -> Case:
        return case.replace(kind=self.name, emulation=emulation, checked=None, breakdown=True)

    def gpu_steps(self, config: ModelConfig) -> StepCounts:
        return HUGE_MODEL_STEPS if (config.model.parameters or 0) > HUGE_PARAMETERS else STEPS

    def summarise(self, report: CaseReport) -> Result:
        from .forecast import emulated_result

        return emulated_result(report)

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        about = "ranks   EMULATED on one device. Compute and memory are measured."
        return [about, *super().table(cases, columns)]

    def lone_table(self, case: CaseResults, columns: Sequence[str] | None) -> list[str]:
        return model_table(case.first, _rows)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        return rank_models(cases, _fastest_forecast)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        from ..model import charts

        forecast = [case for case in cases if case.summary.forecast_step_ms_low]
        yield charts.scaling(forecast, "forecast_{}_per_s_low")
        yield from (charts.time_breakdown(cases), charts.memory_breakdown(cases))


def _conflicts(config: ModelConfig) -> Iterator[str]:
    if config.profile or config.graphs:
        yield "profile=true and graphs=true need real ranks. Leave out emulate=true."
    if not config.strategy.communicates:
        yield "emulate=true runs one rank of many. Add +strategy=fsdp, or another strategy."
    if config.strategy.known_layout(config.world_size) is None:
        yield "emulate=true needs the size of the job. Add world_size=N."
    if (given(config.world_size) or 1) > MAX_RANKS:
        yield f"An emulated job may have {MAX_RANKS:,} ranks, not {config.world_size:,}."


def _rows(record: Result) -> Iterator[tuple[str, str]]:
    s, emulation = record.summary, record.case.emulation or {}
    steps = plural(record.case.steps or 0, "step")
    yield "compute", f"{number(s.compute_ms)} ms per step without communication ({steps})"
    yield from breakdown_rows(record)
    if emulation["network"] is None:
        needs = "needs network.results=DIR, or network.inter_gb_per_s and the like"
        yield "FORECAST", f"{MISSING} ({needs})"
        return
    rate = f"forecast_{'tokens' if s.forecast_tokens_per_s_low else 'samples'}_per_s_low"
    lines = (
        f"{s.text('forecast_step_ms_low')} per step, from full overlap to none",
        s.value(rate) and f"{s.text(rate)} {unit_of(rate)}",
        s.forecast_mfu_low and f"MFU {s.text('forecast_mfu_low')} of {peak_of(record)}",
        f"{number(s.forecast_communication_ms)} ms of communication",
    )
    yield "FORECAST", joined(*lines, by="\n")
    links = network.links_of(emulation)
    speeds = (
        f"{number(link.gb_per_s, 3)} GB/s {where}, {number(link.latency_us, 2)} us per hop"
        for link, where in ((links.intra, "within a node"), (links.inter, "per rank between nodes"))
        if link
    )
    measured = links.curves and "measured times for groups of the same shape"
    per_node = f"{emulation['ranks_per_node']} ranks per node"
    yield "network", joined(per_node, *speeds, measured, by="\n")


def _fastest_forecast(names: Mapping[CaseResults, str]) -> Iterator[Headline]:
    forecast = [case for case in names if case.summary.forecast_step_ms_low]
    if forecast and (low := rate_metric(forecast, "forecast_{}_per_s_low")):
        ends = (low, str(METRICS[low].up_to))
        best = max(forecast, key=lambda case: sum(case.summary.value(end) or 0 for end in ends))
        title = "Fastest FORECAST" if len(names) > 1 else "FORECAST"
        value = f"{best.summary.text(low)} {unit_of(low)}"
        yield Headline(title, names[best], value, "Not measured.")
