"""A worker's part in a model benchmark: it measures one case after the other."""

from functools import partial

from ...launch.protocol import Channel, GraphsCaptured, RanksMeasured
from ...measure.burn_in import windows_file
from ...measure.heartbeat import Stage
from ...measure.reset import ProcessState
from ...parallel.strategies import strategy_of
from ...workloads.userfiles import load_function
from .check import EagerRunner, check
from .measure import measure_rank


def serve(channel: Channel) -> None:
    job, heartbeat, world = channel.job, channel.heartbeat, channel.join_ranks()
    state, communicates = None, False
    for (group,) in channel.assignments():
        case = group.case
        print(f"==== case {case.id}, replicate {job.spec.replicate}")
        if state is not None:
            state.reset(communicates)
        communicates = strategy_of(case).communicates
        world.connect(communicates)
        if state is None:
            # What the user's file sets when it is imported holds for all its cases.
            if case.file:
                world.barrier()
                heartbeat.enter(Stage.CONSTRUCTION)
                load_function(case.file)
            state = ProcessState(world.device)
        log = channel.scratch.of_rank(world.rank, "fsdp")
        files = job.files, log, windows_file(job.folder, case, job.spec.replicate)
        result, saved = measure_rank(case, world, heartbeat, state.keep_track_of, *files)
        heartbeat.enter(Stage.GATHERING)
        # Sent before the check, since eager may need more memory than there is.
        channel.send(RanksMeasured(world.gather(result) or []))
        clear = partial(state.clear, communicates)
        if saved is not None:
            world.barrier()
            heartbeat.enter(Stage.CHECK)
            eager = EagerRunner(world, heartbeat, clear, state.keep_track_of)
            channel.send(check(case, saved, eager))
        if case.graph_options and job.files:
            from . import capture_graphs

            world.barrier()
            heartbeat.enter(Stage.GRAPH_CAPTURE)
            clear()
            seen = capture_graphs.capture(case, world, heartbeat, state.keep_track_of)
            clear()
            if report := capture_graphs.write(case, seen, world, heartbeat, job.files):
                channel.send(GraphsCaptured(report))
        world.barrier()
    world.leave()
