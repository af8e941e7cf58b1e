"""Script benchmarks as a BenchmarkKind."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...display.charts import Chart
from ...display.tables import wrapped
from ...display.text import joined
from ...errors import Infeasible
from ...launch.placement import Allocation
from ...launch.protocol import WorkerSpec
from ...launch.supervisor import CaseReport, Supervisor, Task
from ...results.case import Case
from ...results.plan import CaseGroup, Point
from ...results.records import Result
from ...settings.parser import changed, env_arguments, given
from ...settings.user_code import syntax_tree
from ...workloads.userfiles import user_path
from ..base import BenchmarkKind, Planned
from ..cases import CaseResults, Cases
from ..columns import case_table
from ..labels import labels
from ..model.plan import CPU_STEPS, GPU_STEPS
from ..ranking import Ranking, ReportCases
from .config import ScriptConfig, is_file, script_case
from .table import script_table
from .verdict import verdict


class ScriptBenchmark(BenchmarkKind[ScriptConfig]):
    name = "script"
    noun = "a script"
    config = ScriptConfig
    group = "script"
    groups = {}
    worker = f"{__package__}.worker"
    time_metric = "step_ms_mean"
    unused_fields = (*BenchmarkKind.unused_fields, "dtype", "seed")

    def preview(self, config: ScriptConfig) -> tuple[list[str], list[str]]:
        if is_file(config.script):
            syntax_tree(user_path(config.script))
        if config.device == "accelerator":
            raise Infeasible("A script is measured only on CUDA GPUs and on the CPU.")
        shown = changed(config, but=("env", "vars", "replicates", "dry_run", "out"))
        words = (f"{key}={shlex.quote(value)}" for key, value in shown.items())
        notes = ["seed has no effect on a script, which sets its own."] if config.seed else []
        return [joined(*words, *env_arguments(config.env))], notes

    def plan(self, config: ScriptConfig, allocation: Allocation) -> Planned[ScriptConfig]:
        notes, case = self.preview(config)[1], self.skipped_case(config, allocation)
        allocation.refuse_oversubscription(case.device, case.world_size, config.oversubscribe)
        shared = allocation.place(case.device == "cuda", case.world_size)[0].shared_device
        point = Point(groups=(CaseGroup(case),), shared_device=shared, notes=tuple(notes))
        return _on_hardware(config, allocation), point

    def skipped_case(self, config: ScriptConfig, allocation: Allocation) -> Case:
        own = replace(_on_hardware(config, allocation), seed=0)
        return script_case(
            own,
            own.script,
            list(own.script_args),
            own.tokens_per_step,
            world_size=own.world_size,
            warmup=own.warmup,
            steps=given(own.steps),
            profiled=own.profile or None,
        )

    def user_files(self, config: ScriptConfig) -> list[str]:
        if is_file(config.script):
            return [config.script]
        path = config.script.replace(".", "/")
        return [f"{path}.py", f"{path}/__main__.py"]

    def worker_spec(self, case: Case, replicate: int) -> WorkerSpec:
        return replace(super().worker_spec(case, replicate), keys=(case.id,), runs_script=True)

    def run(self, tasks: Sequence[Task], supervisor: Supervisor) -> None:
        """FLOPs and the profile may take later steps, whose failure loses no timing."""
        (task,) = tasks
        report = supervisor.measure(task)
        supervisor.record(task, [self.summarise(report) if report.ranks else report.failed()])

    def summarise(self, report: CaseReport) -> Result:
        from .summary import script_result

        return script_result(report)

    def settings(self, case: Case) -> dict[str, str]:
        own = super().settings(case)
        del own["script.family"], own["script.args"]
        arguments = case.workload_args["args"]
        return own | ({"script_args": shlex.join(arguments)} if arguments else {})

    def table(self, cases: Cases, columns: Sequence[str] | None) -> list[str]:
        lines = case_table(cases, but=("tflops_per_s", "compile_s"))
        for label, case in zip(labels(cases), cases, strict=True):
            if case.good:
                which = ", first launch" if len(case.good) > 1 else ""
                lines += ["", *wrapped("", f"{label}{which}: {' '.join(verdict(case.first))}")]
        return lines

    def lone_table(self, case: CaseResults, columns: Sequence[str] | None) -> list[str]:
        return script_table(case.first)

    def rankings(self, cases: Cases) -> Iterable[Ranking]:
        from .report import verdicts

        return verdicts(cases)

    def charts(self, cases: Cases, page: ReportCases) -> Iterable[Chart]:
        from .report import script_charts

        return script_charts(cases, page)


def _on_hardware(config: ScriptConfig, allocation: Allocation) -> ScriptConfig:
    device = allocation.device_for(config.device)
    usual = CPU_STEPS if device == "cpu" else GPU_STEPS
    ranks = allocation.usual_ranks(device) if len(allocation.members) > 1 else 1
    return replace(
        config,
        device=device,  # type: ignore[arg-type]
        world_size=given(config.world_size) or ranks,
        warmup=usual.warmup if config.warmup == "auto" else config.warmup,
        steps=usual.steps if config.steps == "auto" else config.steps,
    )
