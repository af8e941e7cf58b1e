"""Who is blamed, in situations that real ranks cannot be brought into at will."""

import signal

import msgspec
import pytest

from orchestrator.launch import blame, monitor, variables
from orchestrator.launch.blame import Exit, RankState, StackDump
from orchestrator.launch.placement import Allocation
from orchestrator.launch.protocol import Channel, RanksMeasured, Scratch, WorkerJob
from orchestrator.measure.exceptions import Raised, describe_exception
from orchestrator.measure.heartbeat import Heartbeat, HeartbeatReading, Stage
from orchestrator.results.records import RankResult

from ..cases import machine, plan, workers_of

RUNNING = HeartbeatReading(pid=1, stage=Stage.TIMED_STEPS, step=3, ticks=50)
LOST_PEER = Raised("RuntimeError: Connection closed by peer", None, False, communication=True)


def test_a_death_is_the_cause_of_the_errors_and_aborts_around_it():
    states = [
        RankState(0, RUNNING, raised=LOST_PEER),
        RankState(1, RUNNING, exit=Exit(-signal.SIGABRT)),
        RankState(2, RUNNING, exit=Exit(-signal.SIGKILL)),
    ]
    assert blame.first_cause(states[:2]) is None
    assert [blame.any_cause(states[:count]).rank for count in (1, 2)] == [0, 1]
    failure = blame.first_cause(states)
    assert (failure.status, failure.rank) == ("crashed", 2) and "SIGKILL" in failure.reason


def test_a_kill_by_the_kernel_is_out_of_memory():
    failure = blame.first_cause([RankState(0, RUNNING, exit=Exit(-9, oom_killed=True))])
    assert failure.status == "oom" and "host memory" in failure.reason


def test_among_ranks_equally_far_the_one_outside_a_collective_hung():
    states = [RankState(rank, RUNNING) for rank in range(2)]
    waiting = StackDump(['File "/env/torch/distributed/distributed_c10d.py", line 9 in all_reduce'])
    busy = StackDump(['File "/home/model.py", line 12 in forward'])
    failure = blame.hang(states, {0: waiting, 1: busy}, "timeout_s=1")
    assert failure.rank == 1 and "model.py:12 in forward" in failure.reason
    assert blame.hang(states, {0: waiting, 1: waiting}, "timeout_s=1").rank is None


def test_slow_steps_are_not_called_a_hang():
    clocks = monitor.Clocks()
    for tick in range(1, 41):
        clocks.advance(
            [RankState(0, HeartbeatReading(stage=Stage.TIMED_STEPS, ticks=tick // 10))], 1.0
        )
    for seconds in range(1, 31):
        clocks.advance([RankState(0, HeartbeatReading(stage=Stage.TIMED_STEPS, ticks=4))], 1.0)
        assert clocks.moving == (seconds <= 20)
    assert clocks.run_s == 70


def test_out_of_memory_is_found_behind_a_wrapper():
    try:
        raise RuntimeError("backend failed") from MemoryError()
    except RuntimeError as error:
        raised = describe_exception(error)
    assert raised.out_of_memory and raised.text == "MemoryError"


def test_a_compiler_cache_on_nfs_is_not_used(tmp_path, monkeypatch):
    import psutil

    mounts = psutil.disk_partitions(all=True)
    nfs = mounts[0]._replace(mountpoint=str(tmp_path / "home"), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*mounts, nfs])
    placements = Allocation.of(machine()).place(False, 1)
    job = WorkerJob(workers_of(plan("model=gpt2 executor=compile").case), ".", placements)

    def cache(folder):
        name = "TORCHINDUCTOR_CACHE_DIR"
        return variables.for_worker(job, 0, Scratch(tmp_path), {name: folder})[name]

    assert cache(f"{tmp_path}/homely") == f"{tmp_path}/homely"
    assert not cache(f"{tmp_path}/home/cache").startswith(str(tmp_path))


def test_the_cause_is_shown_and_not_what_a_pipeline_puts_around_it():
    outer = RuntimeError("\n[Stage 0] failed to run forward:\nargs: (Tensor, Tensor)")
    outer.__cause__ = ValueError("the cause")
    assert describe_exception(outer).text == "ValueError: the cause"


def test_a_message_of_the_wrong_type_fails_in_the_worker(tmp_path):
    job = WorkerJob(workers_of(plan("model=gpt2").case), ".")
    channel = Channel(Scratch(tmp_path).for_job(job), job, Heartbeat(), 0)
    with pytest.raises(msgspec.ValidationError, match="threads"):
        channel.send(RanksMeasured([RankResult(rank=0, threads=1.5)]))
    assert not channel.scratch.stream.read_text()


@pytest.mark.parametrize(
    "cause", ["Failed to CUDA calloc 10485760 bytes", "Cuda failure 2 'out of memory'"]
)
def test_nccl_out_of_memory_is_no_failure_of_communication(cause):
    raised = describe_exception(RuntimeError(f"NCCL error in: x.cpp:1\nLast error:\n{cause}"))
    assert raised.out_of_memory and not raised.communication
