"""Emulation as a BenchmarkKind: a model benchmark with emulate=true."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...display.charts import Chart
from ...display.tables import wrapped
from ...errors import RequestError, refuse
from ...launch.placement import Allocation
from ...launch.supervisor import CaseReport
from ...results.case import Case, digest
from ...results.metrics import METRICS
from ...results.plan import CaseGroup, Point
from ...results.records import Result
from ...settings.parser import given
from ..cases import CaseResults, Cases
from ..labels import Settings
from ..model.config import Best, ModelConfig
from ..model.kind import ModelBenchmark
from ..model.plan import StepCounts, assumed_case
from ..model.ranking import rank_models
from ..model.table import model_table
from ..ranking import Ranking, ReportCases
from . import network
from .ranking import fastest_forecast
from .table import emulation_rows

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
                "a preset such as network=h100_ib400, or network.results=DIR."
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

    def assumed_case(self, config: ModelConfig) -> Case:
        """Before the machine is known."""
        case = assumed_case(config, self.gpu_steps(config))
        return self._emulated(case, network.describe(config.network, case.device, case.world_size))

    def _emulated(self, case: Case, emulation: dict[str, Any]) -> Case:
        return case.replace(kind=self.name, emulation=emulation, checked=None, breakdown=True)

    def gpu_steps(self, config: ModelConfig) -> StepCounts:
        return HUGE_MODEL_STEPS if (config.model.parameters or 0) > HUGE_PARAMETERS else STEPS

    def summarise(self, report: CaseReport) -> Result:
        from .forecast import emulated_result

        return emulated_result(report)

    def shown_settings(self, case: Case, typed: Settings) -> Settings:
        """A network is known by its preset and its speeds, and only failing that by its hash."""
        emulation = case.emulation or {}
        links = emulation.get("network") or {}
        values = {
            f"{end}_{k}": v for end in ("inter", "intra") for k, v in (links.get(end) or {}).items()
        }
        values |= {"ranks_per_node": emulation.get("ranks_per_node")}
        own = {f"network.{key}": f"{value:.4g}" for key, value in values.items() if value}
        return {
            **super().shown_settings(case, typed),
            "network": typed.get("network", "custom") if links else "none",
            **own,
            **{key: value for key, value in typed.items() if key.startswith("network.")},
            "network.id": digest(emulation)[:6],
        }

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        about = "EMULATED on one device. Compute and memory are measured"
        forecast = any(case.summary.forecast_step_ms_low for case in cases)
        about += ", and a FORECAST is not." if forecast else "; there is no forecast."
        return [*wrapped("ranks   ", about), *super().table(cases, columns)]

    def lone_table(self, case: CaseResults, columns: Sequence[str] | None) -> list[str]:
        return model_table(case.first, emulation_rows, case.changed)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        return rank_models(cases, fastest_forecast)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        from ..model import charts
        from .charts import emulated_time, timeline

        forecast = [case for case in cases if case.summary.forecast_step_ms_low]
        yield charts.scaling(forecast, "forecast_{}_per_s_low")
        yield from (emulated_time(cases), charts.memory_breakdown(cases), timeline(forecast, page))


def _conflicts(config: ModelConfig) -> Iterator[str]:
    if config.profile or config.graphs:
        yield "profile=true and graphs=true need real ranks. Leave out emulate=true."
    if not config.strategy.communicates:
        yield "emulate=true runs one rank of many. Add +strategy=fsdp, or another strategy."
    if config.strategy.known_layout(config.world_size) is None:
        yield "emulate=true needs the size of the job. Add world_size=N."
    if (given(config.world_size) or 1) > MAX_RANKS:
        yield f"An emulated job may have {MAX_RANKS:,} ranks, not {config.world_size:,}."
