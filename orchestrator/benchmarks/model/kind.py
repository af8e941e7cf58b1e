"""Model benchmarks as a BenchmarkKind."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...display.charts import Chart
from ...display.tables import paragraphs, wrapped
from ...executors.registry import EXECUTORS, executor_of
from ...graphs.benchmark import time_graphs
from ...launch.placement import Allocation
from ...launch.protocol import WorkerSpec
from ...launch.supervisor import CaseReport, Supervisor, Task
from ...parallel.strategies import STRATEGIES, strategy_of
from ...results.case import Case
from ...results.plan import Point
from ...results.records import Result
from ...results.warnings import warning
from ...settings.network import NETWORKS
from ...settings.parser import changed, env_arguments, show
from ...settings.training import PRECISION_SPECS, model_spec_of
from ...workloads.models.specs import FAMILIES, HfSpec
from ...workloads.userfiles import locate
from ..base import BenchmarkKind, ConfigGroup
from ..cases import CaseResults, Cases
from ..columns import case_table
from ..labels import Settings
from ..ranking import Ranking, ReportCases, ranking_lines
from . import plan, rules
from .config import Best, LargestBatch, ModelConfig
from .plan import StepCounts
from .ranking import fastest, rank_models
from .table import is_cast, measured_rows, model_table
from .training_time import with_training_time

_ALWAYS_SHOWN = ("device", "world_size", "batch_size", "seq_len", "phase", "steps")
_NEVER_SHOWN = ("name", "env", "replicates", "dry_run", "out")


class ModelBenchmark(BenchmarkKind[ModelConfig]):
    name = "model"
    noun = "a model"
    config = ModelConfig
    group = "model"
    groups = {
        "model": ConfigGroup("family", FAMILIES),
        "strategy": ConfigGroup("name", STRATEGIES),
        "executor": ConfigGroup("name", EXECUTORS),
        "precision": ConfigGroup("name", PRECISION_SPECS),
        "network": ConfigGroup("name", NETWORKS),
        "search": ConfigGroup("name", {"batch": LargestBatch, "best": Best}),
    }
    worker = f"{__package__}.worker"
    time_metric = "step_ms_mean"
    label_keys = (
        "model.path",
        "model.id",
        "model._target_",
        "phase",
        "strategy",
        "executor",
        "executor.path",
    )
    unused_fields = ("shape", "dtype")

    def takes(self, config: ModelConfig) -> bool:
        return not config.emulate

    def preview(self, config: ModelConfig) -> tuple[list[str], list[str]]:
        """`auto` stays, as only the target machine can resolve it."""
        rules.check_search(config)
        plan.check_anywhere(config)
        groups = {name: getattr(config, name) for name in self.groups if name != "search"}
        words = [
            f"{g}={spec.name}" for g, spec in groups.items() if spec.name not in (None, "custom")
        ]
        for prefix, spec in (("", config), *((f"{g}.", spec) for g, spec in groups.items())):
            shown = {name: show(getattr(spec, name)) for name in _ALWAYS_SHOWN if not prefix}
            shown |= changed(spec, but=_NEVER_SHOWN)
            words += [f"{prefix}{name}={shlex.quote(value)}" for name, value in shown.items()]
        return [" ".join([*words, *env_arguments(config.env)])], []

    def plan(self, config: ModelConfig, allocation: Allocation) -> tuple[ModelConfig, Point]:
        return plan.resolve(config, allocation, self.gpu_steps(config))

    def skipped_case(self, config: ModelConfig, allocation: Allocation) -> Case:
        return plan.skipped_case(config, allocation, self.gpu_steps(config))

    def gpu_steps(self, config: ModelConfig) -> StepCounts:
        return plan.GPU_STEPS

    def user_files(self, config: ModelConfig) -> list[str]:
        targets = (getattr(spec, "path", None) for spec in (config.model, config.executor))
        files = [own.removesuffix(f":{locate(own)[1]}") for own in targets if own]
        if isinstance(config.model, HfSpec):
            files += [config.model.id, f"{config.model.id}/config.json"]
        return files

    def worker_spec(self, case: Case, replicate: int) -> WorkerSpec:
        model, executor = model_spec_of(case), executor_of(case)
        # After a profile or a graph capture, the profiler or the compiler stays at work.
        alone = (
            "." in (case.optimizer or "")
            or case.strategy_args.get("async_tensor")
            or case.profiled
            or case.graph_options
            or model.needs_own_workers
            or executor.cold_cache
        )
        package = next(iter(model.packages), None)
        return replace(
            super().worker_spec(case, replicate),
            keys=(package, executor.worker_key, case.id if alone else None),
            offloaded=strategy_of(case).offloads,
            cold_cache=executor.cold_cache,
        )

    def run(self, tasks: Sequence[Task], supervisor: Supervisor) -> None:
        """The check and the graph capture follow the timed steps. Their failure loses no timing."""
        (task,) = tasks
        report = supervisor.measure(task)
        later_pass = task.case.checked or task.case.graph_options
        measured = report.ranks and (later_pass or not report.failure)
        result = self.summarise(report) if measured else report.failed()
        result = with_training_time(result, task.point.train_tokens, task.point.gpu_hour_price)
        reused = supervisor.pool.reused
        try:
            if report.graphs is not None:
                graph_report = time_graphs(task, report.graphs, result, supervisor)
                result = result.replace(graph_report=graph_report)
        except BaseException:
            text = "The run was stopped while its graphs were being timed."
            result = result.warned(warning("graphs_unfinished", text))
            raise
        finally:
            supervisor.pool.reused = reused
            supervisor.record(task, [result])

    def summarise(self, report: CaseReport) -> Result:
        from .summary import model_result

        return model_result(report)

    def settings(self, case: Case) -> dict[str, str]:
        own = super().settings(case)
        if own.pop("model.module", None):
            own |= {
                f"model.{key}": show(value) for key, value in case.workload_args["module"].items()
            }
        return own

    def shown_settings(self, case: Case, typed: Settings) -> Settings:
        return {"precision": f"{case.dtype}-on-fp32-shards"} if is_cast(case) else {}

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        lines = case_table(cases, but=("tflops_per_s", "compile_s"))
        if any(case.case.precision == "fp8" and case.summary.mfu for case in cases):
            lines += wrapped("note: ", "MFU under fp8 is of the fp8 peak, twice that of bf16.")
        timed = [case for case in cases if case.time and not case.trial]
        return paragraphs([lines, ranking_lines(self.rankings(timed))])

    def lone_table(self, case: CaseResults, columns: Sequence[str] | None) -> list[str]:
        return model_table(case.first, measured_rows, case.changed)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        return rank_models(cases, fastest)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        from ...graphs.chart import graph_ranking
        from . import charts

        yield from (charts.trade_off(cases), charts.scaling(cases), charts.heat_maps(cases, page))
        yield from (charts.time_breakdown(cases), charts.memory_breakdown(cases))
        yield from (charts.generation(cases), charts.expert_load(cases, page))
        yield charts.energy(cases)
        yield graph_ranking(cases, page)
