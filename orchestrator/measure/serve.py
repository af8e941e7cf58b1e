"""A worker's part in a benchmark of models: it measures one case after the other."""

import os
from functools import partial

from ..launch import variables
from ..launch.beacon import Stage
from ..launch.orders import Desk
from ..records.case import Case
from ..runtime.world import World, join, open_store
from ..workloads.userfiles import load_function
from .afresh import Slate
from .check import Bench, check
from .rank import measure_rank


def serve(desk: Desk) -> None:
    job, slate, communicates = desk.job, None, False
    world = join(job.need, open_store(desk.scratch.root / "store", job.store_prefix))
    in_effect = variables.recorded(os.environ)
    for (group,) in desk.orders():
        case = group.case
        print(f"==== case {case.id}, replicate {job.need.replicate}")
        if slate is not None:
            slate.wipe(communicates)
        communicates = case.strategy != "single"
        world.connect(communicates)
        if slate is None:
            # What the user's file sets when it is imported holds for all its cases.
            if case.file:
                world.barrier()
                desk.beacon.enter(Stage.CONSTRUCTION)
                load_function(case.file)
            slate = Slate(world.device)
        result, evidence = measure_rank(case, world, desk.beacon, slate.keep_track_of, job.files)
        desk.beacon.enter(Stage.GATHERING)
        ranks = world.gather(result)
        if world.rank == 0:
            # Before the check, since eager may need more memory than there is.
            desk.report(ranks=ranks, variables=in_effect)
        if evidence is not None:
            world.barrier()
            desk.beacon.enter(Stage.CHECK)
            clear = partial(slate.clear, communicates)
            verdict = check(case, evidence, Bench(world, desk.beacon, clear, slate.keep_track_of))
            if world.rank == 0:
                desk.report(**verdict)
        if case.graph_options and job.files:
            world.barrier()
            desk.beacon.enter(Stage.GRAPH_CAPTURE)
            _capture_graphs(case, world, desk, slate)
        world.barrier()
    world.leave()


def _capture_graphs(case: Case, world: World, desk: Desk, slate: Slate) -> None:
    from ..graphs import step

    assert desk.job.files is not None
    slate.clear(case.strategy != "single")
    seen = step.capture(case, world, desk.beacon, slate.keep_track_of)
    slate.clear(case.strategy != "single")
    report = step.write(case, seen, world, desk.beacon, desk.job.files)
    if world.rank == 0:
        desk.report(graphs=report)
