"""Runs a config inside a torchrun that the user started, on one node or many.

Each of the user's processes supervises one worker. They report through torchrun's store to rank 0,
which plans, watches and records just as the supervisor of a local run does.
"""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .errors import RequestError
from .launch import variables
from .launch.lifetime import finish_process, stop_process
from .launch.run import Outcome, Run, begin, conclude
from .launch.scratch import Job, Scratch, new_scratch
from .launch.state import Exit, RankState, Stack, capture_stack, log_stack, observe
from .launch.supervisor import Observer
from .launch.watch import POLL_S, START_UP_S, watch
from .measure.probe import probe_machine
from .plan.resolve import resolve
from .plan.schema import Config
from .records.case import Case
from .records.files import to_json
from .records.machine import Machine


class Board:
    """Messages between the user's processes."""

    def __init__(self) -> None:
        timeout = timedelta(seconds=START_UP_S)
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timeout))
        # A script may run several cases, and torchrun keeps its store when it restarts one.
        prefix = f"orchestrator/{os.getenv('TORCHELASTIC_RESTART_COUNT')}"
        self.prefix = f"{prefix}/{store.add(f'{prefix}/runs of {self.rank}', 1)}"
        self._store = dist.PrefixStore(self.prefix, store)

    def put(self, key: str, value: Any) -> None:
        self._store.set(key, to_json(value))

    def has(self, key: str) -> bool:
        return self._store.check([key])

    def get(self, key: str) -> Any:
        return json.loads(self._store.get(key))

    def from_all(self, key: str) -> list[Any]:
        keys = [f"{key} {rank}" for rank in range(self.size)]
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def part(self) -> None:
        """Rank 0 leaves last, since the store may live in its process."""
        self.put(f"left {self.rank}", True)
        if self.rank == 0:
            self.from_all("left")


class Post:
    """This process's worker, and rank 0's view of all of them."""

    def __init__(self, board: Board, scratch: Scratch, job: Job) -> None:
        self._board, self._scratch, self._job = board, scratch, job
        self._published: RankState | None = None
        scratch.write_job(job)
        self.process = subprocess.Popen(
            variables.module_command("worker", scratch.root, os.getpid()),
            env=variables.for_child(job.case.device),
            start_new_session=True,
        )

    def publish(self) -> None:
        code = self.process.poll()
        state = observe(self._scratch, self._board.rank)
        if code is not None and state.exit is None:
            state = replace(state, exit=Exit(code))
        if state != self._published:
            self._board.put(f"state {state.rank}", state)
            self._published = state

    def publish_stack(self) -> None:
        rank = self._board.rank
        stack = capture_stack(self._scratch, rank)
        log_stack(Path(self._job.folder), rank, stack)
        self._board.put(f"stack {rank}", replace(stack, dump=""))

    def follow(self) -> None:
        """What every rank but 0 does until rank 0 has an outcome."""
        asked = False
        while not self._board.has("outcome"):
            self.publish()
            if not asked and (asked := self._board.has("stacks wanted")):
                self.publish_stack()
            time.sleep(POLL_S)

    def poll(self) -> list[RankState]:
        self.publish()
        return [RankState.from_json(state) for state in self._board.from_all("state")]

    def stacks(self) -> dict[int, Stack]:
        self._board.put("stacks wanted", True)
        self.publish_stack()
        return {rank: Stack(**data) for rank, data in enumerate(self._board.from_all("stack"))}

    def launcher_fault(self) -> str | None:
        return None


def take_part(config: Config, observer: Observer) -> Outcome:
    """Every rank gets the same outcome, or the same refusal."""
    try:
        return _take_part(config, observer)
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise ConnectionError(
            f"Lost contact with torchrun or another of its ranks: {cause}"
        ) from None


def _take_part(config: Config, observer: Observer) -> Outcome:
    board, machine = Board(), probe_machine()
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    run = _plan(board, config, machine, local_ranks) if board.rank == 0 else None
    order = board.get("order")
    if "refusal" in order:
        board.part()
        raise RequestError(order["refusal"])
    case = Case.from_json(order["case"])
    shared = case.device == "cuda" and local_ranks > len(machine.gpus)
    job = Job(case, order["folder"], shared, f"{board.prefix}/workers")
    with new_scratch() as scratch, _posted(board, scratch, job) as post:
        if run is None:
            post.follow()
        else:
            board.put("outcome", conclude(run, scratch, watch(post, run.limits, observer(case))))
        outcome = Outcome(**board.get("outcome"))
        if outcome.succeeded:
            finish_process(post.process)
    board.part()
    return outcome


def _plan(board: Board, config: Config, machine: Machine, local_ranks: int) -> Run | None:
    try:
        if config.world_size not in ("auto", board.size):
            raise RequestError(
                f"world_size={config.world_size} contradicts the {board.size} ranks that torchrun "
                "started. Leave it out."
            )
        run = begin(resolve(replace(config, world_size=board.size), machine, local_ranks), machine)
    except RequestError as error:
        board.put("order", {"refusal": str(error)})
        return None
    board.put("order", {"case": run.plan.case, "folder": str(run.folder.absolute())})
    return run


@contextmanager
def _posted(board: Board, scratch: Scratch, job: Job) -> Iterator[Post]:
    post = Post(board, scratch, job)
    try:
        yield post
    finally:
        stop_process(post.process)
