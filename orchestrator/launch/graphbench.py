"""Times the scripts of a model's graphs as operators, in workers that may crash."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..analysis import graphs
from ..plan.opplan import resolve_timer
from ..plan.opschema import Timer
from ..plan.schedule import Need
from ..records.case import Case
from ..records.files import to_plain
from ..records.group import Group
from ..records.point import Task
from ..records.result import Result
from ..workloads.base import BACKWARD_PHASES
from .pool import Pool
from .queue import Queue
from .state import RankState
from .watch import Limits


def benchmarked(
    task: Task,
    report: Mapping[str, Any],
    result: Result,
    pool: Pool,
    moved: Callable[[Sequence[RankState]], None],
) -> dict[str, Any]:
    """The finished report, from the one that the model's workers began."""
    case, options, tasks, owners = task.case, task.case.graph_options or {}, [], {}
    for graph in (graph for graph in report["graphs"] if graph["file"]):
        for run in graphs.runs_of(graph):
            own = _as_operator(result, graph, pool.folder / graph["file"], run)
            tasks.append(replace(task, group=Group(own, None)))
            owners[own.id] = graph, run

    def take(done: Task, results: Sequence[Result]) -> None:
        graphs.add(*owners[done.case.id], to_plain(results))

    def update(states: Sequence[RankState], messages: Sequence[dict[str, Any]]) -> None:
        for message in messages:
            queue.take(message)
        moved(states)

    if tasks:
        queue = Queue(tasks, lambda _: {}, take)
        # All scripts share a worker: unlike a user's own files, they change nothing in it.
        need = replace(Need.of(tasks[0].case), file=None, inspected=case.id)
        limits = Limits(None, task.point.compile_timeout_s, for_each_step=True)
        while groups := queue.next_order():
            if failure := pool.carry_out(need, groups, limits, update):
                queue.recover(failure)
    backward = case.phase in ("train", *BACKWARD_PHASES)
    # A step of backward alone has no share that a graph's forward and backward could be.
    whole_ms = None if case.phase == "backward" else result.summary.step_ms_mean
    found = graphs.concluded(report, options["as_in_the_step"], whole_ms, backward)
    graphs.tidy(found, pool.folder, options["keep"])
    return found


def _as_operator(model: Result, graph: Mapping[str, Any], script: Path, run: graphs.Run) -> Case:
    """With the threads that one of the model's ranks had."""
    case, threads = model.case, model.ranks[0].threads
    return Case(
        workload="graph",
        workload_args={"family": "file", "path": f"{script}:{run.function}"},
        strategy="single",
        executor="eager",
        phase=run.phase,
        device=case.device,
        world_size=1,
        precision="tf32" if graph["tf32"] else "fp32",
        dtype="auto",
        shape=None,
        warmup=None,
        steps=None if run.timed else 1,
        seed=case.seed,
        timer=asdict(resolve_timer(Timer(cache="hot"), case.device, None)),
        env={**(case.env or {}), "OMP_NUM_THREADS": str(threads)},
    )
