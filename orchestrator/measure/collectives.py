"""A worker's part in a benchmark of collectives."""

import os
import re
import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..launch import variables
from ..launch.beacon import Beacon, Stage
from ..launch.orders import Desk
from ..records.case import Case
from ..records.result import RankResult
from ..runtime import internals
from ..runtime.phases import Step
from ..runtime.world import NO_TIMEOUT, World, join, open_store
from ..workloads.collectives.kinds import Buffers, Exchange, make_exchange
from ..workloads.collectives.specs import DEVICE_TESTS
from . import nvml
from .clock import clock_for
from .loop import Loop
from .memory import forget_memory
from .probe import describe_device
from .waits import Waits

_TRANSPORT = re.compile(r"Channel .* via (NET/[^/\s]+|[A-Za-z0-9]+)")
LONGEST_HOLD_MS = 500.0


@dataclass
class Team:
    """The ranks that this one talks to, and what NCCL has said that it connects them with."""

    number: int
    group: dist.ProcessGroup | None
    transports: set[str] = field(default_factory=set)


def serve(desk: Desk) -> None:
    world = join(desk.job.need, open_store(desk.scratch.root / "store", desk.job.store_prefix))
    teams: dict[str, Team] = {}
    log, read = desk.scratch.log(world.rank), 0
    for (group,) in desk.orders():
        case = group.case
        print(f"==== case {case.id}, replicate {desk.job.need.replicate}")
        desk.beacon.enter(Stage.CONSTRUCTION)
        own = case.workload_args
        span = "alone" if own["kind"] in DEVICE_TESTS else own["span"]
        if span not in teams:
            teams[span] = _team(span, world)
        team = teams[span]
        figures, wrong = _measure(case, team, world, desk.beacon)
        said, read = _since(log, read)
        team.transports.update(_TRANSPORT.findall(said))
        result = RankResult(
            rank=world.rank,
            host=socket.gethostname(),
            threads=torch.get_num_threads(),
            group=team.number,
            transports=sorted(team.transports) or None,
            **describe_device(world.device),
            **figures,
        )
        desk.beacon.enter(Stage.GATHERING)
        if (found := world.gather((result, wrong))) is not None:
            ranks, faults = zip(*found, strict=True)
            desk.report(ranks=ranks, variables=variables.recorded(os.environ), faults=faults)
        forget_memory(world.device)
        world.barrier()
    world.leave()


def _team(span: str, world: World) -> Team:
    if span == "alone":
        return Team(world.rank, None)
    if span == "world":
        return Team(0, dist.group.WORLD)
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    numbers = [
        rank // per_node if span == "node" else rank % per_node for rank in range(world.size)
    ]
    members = [[r for r, n in enumerate(numbers) if n == own] for own in sorted(set(numbers))]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=NO_TIMEOUT)
    return Team(numbers[world.rank], group)


def _measure(
    case: Case, team: Team, world: World, beacon: Beacon
) -> tuple[dict[str, Any], str | None]:
    """Fields of a RankResult, and what was wrong with the values."""
    assert case.shape is not None and case.warmup is not None and case.steps is not None
    buffers = Buffers(case.shape[0], getattr(torch, case.dtype), world.device)
    exchange = make_exchange(case.workload_args["kind"], buffers, team.group)
    beacon.enter(Stage.FIRST_STEP)
    faults = [_fault(exchange, case.seed + 1, "before")]

    def run() -> None:
        exchange.run()

    clock = clock_for(case.device)
    loop = Loop(Step(run), clock, Waits(clock, beacon), beacon)
    world.barrier()
    began = time.perf_counter()
    loop.run(Stage.WARM_UP, case.warmup)
    queue_ms = (time.perf_counter() - began) * 1e3 / case.warmup if case.warmup else 0.2
    world.barrier()
    cuda = case.device == "cuda"
    if cuda:
        # The calls then wait in the queue, so their time is not the host's.
        internals.hold_stream(min(2 * case.steps * queue_ms + 1, LONGEST_HOLD_MS))
    if cuda and team.group is not None:
        dist.all_reduce(torch.zeros(1, device=world.device), group=team.group)
    window = loop.run(Stage.TIMED_STEPS, case.steps)
    world.barrier()
    figures: dict[str, Any] = {"step_ms": window.step_ms(), "host_ms": window.host_ms}
    if cuda:
        gpu = nvml.Device(describe_device(world.device)["device_uuid"])
        figures |= gpu.clocks() | {"gpu_processes": gpu.processes()}
    beacon.enter(Stage.CHECK)
    faults.append(_fault(exchange, case.seed + 2, "after"))
    return figures, next(filter(None, faults), None)


def _fault(exchange: Exchange, salt: int, when: str) -> str | None:
    exchange.fill(salt)
    exchange.run()
    wrong = exchange.wrong()
    return f"{wrong:,} wrong elements {when} the timed calls" if wrong else None


def _since(log: Path, offset: int) -> tuple[str, int]:
    """What this rank has printed since `offset`, and where that ends."""
    sys.stdout.flush()
    with log.open("rb") as file:
        file.seek(offset)
        return file.read().decode(errors="replace"), file.tell()
