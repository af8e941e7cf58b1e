"""What joining, monitoring and gathering add to a case on up to 64 simulated nodes of 8 ranks.

    python scripts/benchmarks/many_nodes.py [--rounds 3]

Each node is a process that runs the real leader or follower, and joins torchrun's real c10d
rendezvous, over loopback. A thread stands in for its workers: it moves their heartbeats for a fixed
time, and rank 0 reports every rank's samples. Importing torch and the workers' own collectives are
left out. The baseline is one such node. Exit status 1 means a missed target.
"""

import argparse
import gc
import inspect
import multiprocessing
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from torch.distributed import run as torchrun_command
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import orchestrator.benchmarks.model.summary  # noqa: E402
import orchestrator.launch.multinode.member  # noqa: E402, F401
from orchestrator.cli.run import result_lines  # noqa: E402
from orchestrator.launch import torchrun  # noqa: E402
from orchestrator.launch.placement import Allocation  # noqa: E402
from orchestrator.launch.pool import SiteNeeds, WorkerGroup  # noqa: E402
from orchestrator.launch.protocol import (  # noqa: E402
    Channel,
    RanksMeasured,
    Scratch,
    WorkerJob,
    new_scratch,
)
from orchestrator.launch.supervisor import Listener  # noqa: E402
from orchestrator.measure.heartbeat import Heartbeat, Stage  # noqa: E402
from orchestrator.measure.machine import probe_machine  # noqa: E402
from orchestrator.plan.request import Request, read_request  # noqa: E402
from orchestrator.results import journal  # noqa: E402
from orchestrator.results.machine import Gpu  # noqa: E402
from orchestrator.runner.execute import execute  # noqa: E402

GPUS, STEPS, CASE_S, TARGET_S = 8, 50, 5.0, 10.0
MACHINE = probe_machine()
MEASURED = journal.read(ROOT / "tests/records/format1-h100.jsonl")[0].ranks[0]


class NoProcesses:
    def failure(self) -> None: ...
    def finish(self) -> None: ...
    def stop(self) -> None: ...


@dataclass
class SimulatedSite:
    scratch: Scratch
    allocation: Allocation

    def start(self, job: WorkerJob) -> WorkerGroup:
        return self.launch(replace(job, placements=self.allocation.place(True, GPUS)))

    def launch(self, job: WorkerJob) -> WorkerGroup:
        scratch = self.scratch.for_job(job)
        threading.Thread(target=simulate, args=(job, scratch), daemon=True).start()
        return WorkerGroup(scratch, [own.rank for own in job.placements], NoProcesses())

    def own_log(self) -> bytes:
        return b""


def simulate(job: WorkerJob, scratch: Scratch) -> None:
    options = ["--rdzv-backend=c10d", *torchrun.rendezvous_options(job, scratch), "worker"]
    config = torchrun_command.config_from_args(torchrun_command.parse_args(options))[0]
    where = "c10d", config.rdzv_endpoint, config.run_id, config.min_nodes, config.max_nodes
    parameters = RendezvousParameters(*where, config.local_addr, **config.rdzv_configs)
    time.sleep(job.placements[0].member * torchrun.STAGGER_S)
    handler = get_rendezvous_handler(parameters)
    assert handler.next_rendezvous().rank == job.placements[0].member
    beats = [Heartbeat(scratch.of_rank(own.rank, "heartbeat")) for own in job.placements]
    channel, began = Channel(scratch, job, beats[0], job.placements[0].rank), time.monotonic()
    for _ in channel.assignments():
        for step in range(1, STEPS + 1):
            time.sleep(max(0.0, began + step * CASE_S / STEPS - time.monotonic()))
            handler.num_nodes_waiting()
            for beat in beats:
                beat.enter(Stage.TIMED_STEPS, step)
        if channel.rank == 0:
            times = [100 + step / 7 for step in range(STEPS)]
            own = MEASURED.replace(step_ms=times, host_ms=times, wait_ms=[t / 3 for t in times])
            ranks = range(job.spec.world_size)
            channel.send(RanksMeasured([own.replace(rank=r, device_uuid=str(r)) for r in ranks]))
        for beat in beats[1:]:
            beat.enter(Stage.DONE, 1)


def node(number: int, request: Request, start: Any, ended: Any) -> None:
    gpus = tuple(Gpu("NVIDIA H100", 2**36, (9, 0), uuid=f"{number}-{at}") for at in range(GPUS))
    machine = replace(MACHINE, host=f"node{number}", gpus=gpus, cores=64)

    @contextmanager
    def started(needs: SiteNeeds) -> Iterator[SimulatedSite]:
        with new_scratch() as scratch:
            yield SimulatedSite(scratch, Allocation.of(machine))

    start.wait()
    with mock.patch.object(torchrun, "started", started):
        outcome = execute(request, Listener())
    assert outcome.succeeded
    if outcome.leads:
        assert len(outcome.records[0].ranks) == start.parties * GPUS - GPUS and result_lines(
            outcome
        )
        ended.set()
    # Ending a process that has imported torch would take cores from the other nodes.
    ended.wait()


def added_s(nodes: int) -> float:
    """From the start of all processes until the leader has its table, less the case itself."""
    fork = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"launcher.rdzv_endpoint=127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        words = ["model=gpt2", "strategy=fsdp", f"steps={STEPS}", f"out={folder}/run"]
        request = read_request([*words, "launcher=nodes", f"launcher.nodes={nodes}", endpoint])
        start, ended = fork.Barrier(nodes + 1), fork.Event()
        processes = [
            fork.Process(target=node, args=(at, request, start, ended), daemon=True)
            for at in range(nodes)
        ]
        # Or each fork's first garbage collection would copy all of torch's objects.
        gc.freeze()
        for process in processes:
            process.start()
        start.wait()
        began = time.monotonic()
        if not ended.wait(300):
            sys.exit(f"The run on {nodes} nodes did not end.")
        seconds = time.monotonic() - began
        for process in processes:
            process.join()
    return seconds - CASE_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # The rendezvous calls this, and the first call walks all modules. That is part of the import.
    inspect.getmodule(inspect.currentframe())
    print("simulated nodes  ranks  added to a case (median, range)")
    for nodes in (1, 8, 16, 32, 64):
        times = [added_s(nodes) for _ in range(rounds)]
        median = statistics.median(times)
        print(
            f"{nodes:15} {nodes * GPUS:6}  {median:5.2f} s ({min(times):.2f} to {max(times):.2f})"
        )
    return int(median > TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
