"""A worker that emulates one rank of a larger job, and under a pipeline one of each kind."""

from ...launch.protocol import Channel, RanksMeasured
from ...measure.heartbeat import Stage
from ...measure.reset import ProcessState
from ...parallel.mesh import emulated_world
from ...parallel.strategies import layout_of
from ...results.warnings import warning
from ...workloads.userfiles import load_function
from ..model.measure import measure_rank
from .arithmetic import micro_batches_to_run
from .lengthen import alike_ranks, lengthened

LEFTOVER = warning("memory_left_over", "This peak includes memory that the previous stage left.")


def serve(channel: Channel) -> None:
    spec, heartbeat, state = channel.job.spec, channel.heartbeat, None
    device = channel.take_device()
    for (group,) in channel.assignments():
        case, ranks = group.case, []
        if state is None:
            if case.file:
                heartbeat.enter(Stage.CONSTRUCTION)
                load_function(case.file)
            state = ProcessState(device)
        else:
            state.reset(communicated=False)
        short, groups = case.replace(grad_accum=micro_batches_to_run(case)), [[0]]
        for stands_for in groups:
            rank = stands_for[0] * case.world_size // layout_of(case).pipeline
            print(f"==== case {case.id}, replicate {spec.replicate}, as rank {rank}")
            left = state.clear(communicated=False) if rank else None
            with emulated_world(rank, case.world_size, device) as world:
                result, _ = measure_rank(short, world, heartbeat, state.keep_track_of)
            assert result.timeline is not None
            groups += [] if rank else alike_ranks(case, result.timeline.blocks)
            result = lengthened(result, short, case, stands_for)
            ranks.append(result.warned(LEFTOVER) if left else result)
        channel.send(RanksMeasured(ranks))
