"""A worker's part in a benchmark of collectives."""

import os
import re
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from ... import torch_internals
from ...display.text import joined
from ...launch.protocol import Channel, RanksMeasured, Verified
from ...measure import nvml
from ...measure.burn_in import burn_in, windows_file
from ...measure.heartbeat import Heartbeat, Stage
from ...measure.loop import CLOCKS, Loop, Step, Waits, collecting
from ...measure.machine import describe_rank
from ...measure.memory import forget_memory
from ...measure.telemetry import Telemetry
from ...parallel.mesh import NO_TIMEOUT, World
from ...results.case import Case
from ...results.records import RankResult
from ...workloads.collectives.kinds import Buffers, Exchange, make_exchange
from ...workloads.collectives.specs import DEVICE_TESTS
from .pairs import rounds
from .plan import aligned_elements

_TRANSPORT = re.compile(r"Channel .* via (NET/[^/\s]+|[A-Za-z0-9]+)(?:\S*/(GDRDMA))?")
LONGEST_HOLD_MS = 500.0
# For a rank that sits a round out.
IDLE = Exchange(lambda _: None, lambda: None, lambda: 0)


@dataclass
class Subgroup:
    """The ranks that this one talks to, and what NCCL has said that it connects them with."""

    number: int
    group: dist.ProcessGroup | None
    transports: set[str] = field(default_factory=set)


def serve(channel: Channel) -> None:
    world, heartbeat = channel.join_ranks(), channel.heartbeat
    subgroups: dict[str, Subgroup] = {}
    log, read = channel.scratch.of_rank(world.rank, "log"), 0
    for (group,) in channel.assignments():
        case, own = group.case, group.case.workload_args
        print(f"==== case {case.id}, replicate {channel.job.spec.replicate}")
        heartbeat.enter(Stage.CONSTRUCTION)
        span = "alone" if own["kind"] in DEVICE_TESTS else own["span"]
        if span not in subgroups:
            subgroups[span] = _subgroup(span, world)
        subgroup = subgroups[span]
        if span == "pairs":
            result, mismatch = _in_pairs(case, world, heartbeat)
        else:
            windows = windows_file(channel.job.folder, case, channel.job.spec.replicate)
            result, mismatch = _measure(case, subgroup, world, heartbeat, windows=windows)
        printed, read = _since(log, read)
        subgroup.transports.update(transports_in(printed))
        transports = sorted(subgroup.transports) or None
        result = result.replace(
            group=subgroup.number, transports=transports, wrong_values=bool(mismatch)
        )
        heartbeat.enter(Stage.GATHERING)
        if (found := world.gather((result, mismatch))) is not None:
            channel.send(RanksMeasured([rank for rank, _ in found]))
            channel.send(_verdict([mismatch for _, mismatch in found]))
        forget_memory(world.device)
        world.barrier()
    world.leave()


def transports_in(log: str) -> set[str]:
    return {name for found in _TRANSPORT.findall(log) for name in found if name}


def _in_pairs(case: Case, world: World, heartbeat: Heartbeat) -> tuple[RankResult, str | None]:
    """The rank's own times are those of its slowest pair."""
    per_node, met = int(os.environ["LOCAL_WORLD_SIZE"]), dict[str, RankResult]()
    mismatch = None
    for pairs in rounds(world.size // per_node, per_node, case.workload_args.get("rounds")):
        group, _ = dist.new_subgroups_by_enumeration(list(map(sorted, pairs)), timeout=NO_TIMEOUT)
        partner = next((sum(own) - world.rank for own in pairs if world.rank in own), None)
        result, wrong = _measure(case, Subgroup(0, group), world, heartbeat, idle=partner is None)
        if partner is not None:
            met[str(partner)], mismatch = result, mismatch or wrong
            # Each communicator holds buffers on the device.
            dist.destroy_process_group(group)
    times = {other: statistics.median(own.step_ms) for other, own in met.items()}
    return met[max(times, key=times.__getitem__)].replace(pair_ms=times), mismatch


def _verdict(mismatches: Sequence[str | None]) -> Verified:
    if not (wrong := [rank for rank, mismatch in enumerate(mismatches) if mismatch]):
        return Verified()
    others = len(wrong) > 1 and f"{len(wrong)} of {len(mismatches)} ranks had some."
    reason = joined(f"Rank {wrong[0]} had {mismatches[wrong[0]]}.", others)
    return Verified(reason=reason, rank=wrong[0])


def _subgroup(span: str, world: World) -> Subgroup:
    if span == "alone":
        return Subgroup(world.rank, None)
    if span in ("world", "pairs"):
        return Subgroup(0, dist.group.WORLD)
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    numbers = [r // per_node if span == "node" else r % per_node for r in range(world.size)]
    members = [[r for r, n in enumerate(numbers) if n == own] for own in sorted(set(numbers))]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=NO_TIMEOUT)
    return Subgroup(numbers[world.rank], group)


def _measure(
    case: Case,
    subgroup: Subgroup,
    world: World,
    heartbeat: Heartbeat,
    idle: bool = False,
    windows: Path | None = None,
) -> tuple[RankResult, str | None]:
    """Also what was wrong with the values."""
    assert case.warmup is not None and case.steps is not None
    buffers = Buffers(aligned_elements(case), getattr(torch, case.dtype), world.device)
    exchange = IDLE if idle else make_exchange(case.workload_args["kind"], buffers, subgroup.group)
    heartbeat.enter(Stage.FIRST_STEP)
    mismatches = [_mismatch(exchange, case.seed + 1, "before")]

    def run() -> None:
        exchange.run()

    clock = CLOCKS[case.device]
    loop = Loop(Step(run), clock, Waits(clock, heartbeat), heartbeat)
    world.barrier()
    began = time.perf_counter()
    loop.run(Stage.WARM_UP, case.warmup)
    queue_ms = (time.perf_counter() - began) * 1e3 / case.warmup if case.warmup else 0.2
    world.barrier()
    cuda, result = case.device == "cuda", describe_rank(world.rank, world.device)
    gpu = nvml.Device(str(result.device_uuid)) if cuda else None
    with collecting(world.device, case.steps) as metrics, Telemetry(gpu) as telemetry:
        if cuda:
            # The calls then wait in the queue, so their time is not the host's.
            torch_internals.hold_stream(min(2 * case.steps * queue_ms + 1, LONGEST_HOLD_MS))
        if cuda and subgroup.group is not None:
            dist.all_reduce(torch.zeros(1, device=world.device), group=subgroup.group)
        window = loop.run(Stage.TIMED_STEPS, case.steps)
        world.barrier()
    metrics |= {"step_ms": window.step_ms(), "host_ms": window.host_ms}
    if gpu is not None:
        metrics |= gpu.clocks() | telemetry.reading.health() | {"gpu_processes": gpu.processes()}
    result = result.replace(**metrics)
    if case.duration_s:

        def is_wrong() -> bool:
            found = _mismatch(exchange, case.seed + 3, "in the burn-in after")
            mismatches[0] = mismatches[0] or found
            return found is not None

        result = burn_in(result, case, loop, world, windows, subgroup.group is None, is_wrong)
    heartbeat.enter(Stage.CHECK)
    mismatches.append(_mismatch(exchange, case.seed + 2, "after"))
    return result, next(filter(None, mismatches), None)


def _mismatch(exchange: Exchange, salt: int, when: str) -> str | None:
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
