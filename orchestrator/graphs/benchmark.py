"""Times the scripts of a model's graphs as operators, in workers that may crash."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..benchmarks.operator.config import Timer
from ..benchmarks.operator.kind import OperatorBenchmark
from ..benchmarks.operator.plan import operator_case, resolve_timer
from ..benchmarks.operator.queue import run_groups
from ..launch.monitor import Timeouts
from ..launch.supervisor import Supervisor, Task
from ..results.case import Case
from ..results.graph_report import Graph, GraphReport
from ..results.plan import CaseGroup
from ..results.records import Result
from ..workloads.base import BACKWARD_PHASES
from . import verdicts


def time_graphs(
    task: Task, report: GraphReport, model: Result, supervisor: Supervisor
) -> GraphReport:
    """Finishes the report that the model's workers began."""
    case, options, root = task.case, task.case.graph_options or {}, supervisor.pool.folder
    tasks, owners = [], {}
    for graph in report["graphs"]:
        for run in verdicts.runs_of(graph) if graph["file"] else ():
            own = _as_operator(model, graph, root / str(graph["file"]), run)
            # All scripts share a worker: unlike a user's own files, they change nothing in it.
            workers = replace(OperatorBenchmark().worker_spec(own, 0), file=None, keys=(case.id,))
            tasks.append(Task(task.point, CaseGroup(own), workers))
            owners[own.id] = graph, run

    def take(done: Task, results: Sequence[Result]) -> None:
        verdicts.add(*owners[done.case.id], results)

    if tasks:
        timeouts = Timeouts(None, task.point.compile_timeout_s, for_each_step=True)
        run_groups(tasks, supervisor, timeouts, take, shown_as=task)
    # A step of backward alone has no share that a graph's forward and backward could be.
    whole_ms = None if case.phase == "backward" else model.summary.step_ms_mean
    verdicts.conclude(report, options["as_in_the_step"], whole_ms, case.phase in BACKWARD_PHASES)
    verdicts.tidy(report, root, options["keep"])
    return report


def _as_operator(model: Result, graph: Graph, script: Path, run: verdicts.ScriptRun) -> Case:
    """With the threads that one of the model's ranks had."""
    case = model.case
    return operator_case(
        None,
        resolve_timer(Timer(cache="hot"), case.device, None),
        workload="graph",
        workload_args={"family": "file", "path": f"{script}:{run.function}"},
        phase=run.phase,
        device=case.device,
        precision="tf32" if graph["tf32"] else "fp32",
        steps=None if run.timed else 1,
        seed=case.seed,
        env={**(case.env or {}), "OMP_NUM_THREADS": str(model.ranks[0].threads)},
    )
