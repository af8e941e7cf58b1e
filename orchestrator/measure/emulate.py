"""A worker that plays one rank of a larger job, and under a pipeline one of each stage in turn."""

import os
from dataclasses import replace

from ..launch import variables
from ..launch.beacon import Stage
from ..launch.orders import Desk
from ..records.layout import Layout
from ..runtime.world import own_device, pretend
from ..workloads.userfiles import load_function
from .afresh import Slate
from .rank import measure_rank


def serve(desk: Desk) -> None:
    device, slate = own_device(desk.job.need), None
    in_effect = variables.recorded(os.environ)
    for (group,) in desk.orders():
        case, ranks = group.case, []
        if slate is None:
            if case.file:
                desk.beacon.enter(Stage.CONSTRUCTION)
                load_function(case.file)
            slate = Slate(device)
        else:
            slate.wipe(communicated=False)
        for rank in range(0, case.world_size, case.world_size // Layout.of(case).pipeline):
            print(f"==== case {case.id}, replicate {desk.job.need.replicate}, as rank {rank}")
            left = slate.clear(communicated=False) if rank else None
            with pretend(rank, case.world_size, device) as world:
                result, _ = measure_rank(case, world, desk.beacon, slate.keep_track_of)
            doubt = "The stage before this one left memory behind, which its peak includes."
            ranks.append(replace(result, warnings=result.warnings + [doubt] * bool(left)))
        desk.report(ranks=ranks, variables=in_effect)
