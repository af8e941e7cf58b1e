"""How the supervisor and the workers of a node talk: through files in a private folder."""

import errno
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile, mkdtemp
from typing import TYPE_CHECKING, Any, Literal

from msgspec import structs

from ..errors import RequestError
from ..measure.heartbeat import Heartbeat, Stage
from ..results.case import Case, Record
from ..results.files import from_json, read_json, to_json, write_json
from ..results.graph_report import GraphReport
from ..results.plan import CaseGroup
from ..results.records import Check, RankResult, Status
from ..results.warnings import Notice
from ..settings.env import recorded_variables
from ..settings.secrets import REFERENCE, revealed, variables_in
from .placement import RankPlacement
from .storage import local_temp


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What is fixed when workers start. Tasks with equal specs run in the same processes."""

    # The module whose `serve(channel)` each rank runs.
    module: str
    device: str
    world_size: int
    env: tuple[tuple[str, str], ...] = ()
    # The user's file, which may change anything in the process that imports it.
    file: str | None = None
    # Whatever else keeps cases apart, such as a package that stays in memory.
    keys: tuple[str | None, ...] = ()
    offloaded: bool = False
    cold_cache: bool = False
    # Only NCCL's log says which transports it uses.
    logs_nccl: bool = False
    # The user's script gets the thread count that torchrun alone would give it.
    runs_script: bool = False
    replicate: int = 0


class Started(Record, frozen=True, tag=True):
    """Rank 0 has begun an assignment, with these environment variables in effect."""

    variables: dict[str, str]


class RanksMeasured(Record, frozen=True, tag=True):
    ranks: list[RankResult]


class Verified(Record, frozen=True, tag=True):
    """The result of a correctness check. `reason` says what is incorrect, if anything is."""

    check: Check | None = None
    reason: str | None = None
    rank: int | None = None
    notices: list[Notice] = []


class GraphsCaptured(Record, frozen=True, tag=True):
    report: GraphReport


class VariantsChosen(Record, frozen=True, tag=True):
    variants: list[str]
    reference: str


class MeasuredVariant(Record, frozen=True):
    variant: str | None
    status: Status
    reason: str | None
    rank: RankResult
    check: Check | None = None
    # The variant that its speed-up is over; None if it gets none.
    reference: str | None = None
    matrix_dtype: str | None = None
    cache_bytes: int = 0
    # What the inputs turned out to be, where the plan left that open.
    dtype: str | None = None


class VariantsMeasured(Record, frozen=True, tag=True):
    variants: list[MeasuredVariant]


Message = Started | RanksMeasured | Verified | GraphsCaptured | VariantsChosen | VariantsMeasured


@dataclass(frozen=True)
class Rendezvous:
    """Where the torchruns of one job meet, and their workers. `name` is its key in the store."""

    address: str
    port: int
    name: str
    agents: int


@dataclass(frozen=True)
class WorkerJob:
    """What workers are started for. Without a `rendezvous`, one torchrun starts them all."""

    spec: WorkerSpec
    # The directory that the user's relative paths start from.
    home: str
    placements: Sequence[RankPlacement] = ()
    rendezvous: Rendezvous | None = None
    # The run's folder, for the files that workers write themselves.
    folder: str | None = None

    @property
    def files(self) -> Path | None:
        """Only the first launch of a case writes any."""
        return None if self.folder is None or self.spec.replicate else Path(self.folder)


RankFile = Literal["heartbeat", "error", "exit", "stack", "log", "fsdp", "ask", "recorded"]


# Building paths would be most of the cost of watching a rank.
_joined = lru_cache(4096)(Path.joinpath)
_LAST_WORDS: tuple[RankFile, ...] = ("error", "exit")
# With less, the folder counts as full: a process that failed for lack of room may have freed some.
ROOM_BYTES = 2**18


@dataclass(frozen=True)
class Scratch:
    root: Path

    @property
    def machine(self) -> Path:
        return self.root / "machine.json"

    @property
    def stream(self) -> Path:
        """Rank 0's messages, one on each line."""
        return self.root / "stream.jsonl"

    @property
    def agent_log(self) -> Path:
        return self.root / "torchrun.log"

    @property
    def ended(self) -> Path:
        """torchrun's exit status, once it and all that it started are gone."""
        return self.root / "ended.json"

    def assignment(self, number: int) -> Path:
        return self.root / f"assignment{number}.json"

    def of_rank(self, rank: int, what: RankFile) -> Path:
        return _joined(self.root, f"rank{rank}.{what}")

    def for_job(self, job: WorkerJob) -> "Scratch":
        """A folder of their own for one set of workers."""
        scratch = Scratch(Path(mkdtemp(prefix="workers-", dir=self.root)))
        write_json(scratch.root / "job.json", job)
        scratch.stream.touch()
        for own in job.placements:
            for what in _LAST_WORDS:
                scratch._room(own.rank, what).write_bytes(b" " * 4096)
        return scratch

    def report(self, rank: int, what: RankFile, value: object) -> None:
        """Writes a rank's error or exit, into room that was taken before the disk could fill."""
        with (
            suppress(FileNotFoundError),
            self._room(rank, what).open("r+", encoding="utf-8") as room,
        ):
            room.write(to_json(value))
            room.flush()
            self._room(rank, what).replace(self.of_rank(rank, what))

    def _room(self, rank: int, what: RankFile) -> Path:
        return self.root / f"rank{rank}.{what}.room"

    def check_room(self) -> None:
        """Raises OSError, with the folder's name, if it is full or gone."""
        try:
            with TemporaryFile(dir=self.root, buffering=0) as probe:
                os.posix_fallocate(probe.fileno(), 0, ROOM_BYTES)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
                raise _no_room(error) from None

    def read_job(self) -> WorkerJob:
        return from_json((self.root / "job.json").read_bytes(), WorkerJob)


@contextmanager
def new_scratch() -> Iterator[Scratch]:
    """A private folder on this node, removed afterwards."""
    try:
        private = TemporaryDirectory("", "orchestrator-", local_temp(), ignore_cleanup_errors=True)
    except OSError as error:
        raise _no_room(error) from None
    with private as root:
        scratch = Scratch(Path(root))
        try:
            yield scratch
        except (OSError, RequestError):
            scratch.check_room()
            raise


def _no_room(error: OSError) -> OSError:
    return OSError(
        f"Cannot write to the temporary folder {local_temp()}: {error.strerror}. Make room there "
        "or set TMPDIR. `resume` then continues this run."
    )


if TYPE_CHECKING:
    import torch

    from ..parallel.mesh import World

POLL_S = 0.01


def passed_on(case: Case) -> dict[str, Any]:
    """The fields that can refer to secrets."""
    return {name: getattr(case, name) for name in ("workload_args", "optimizer_args", "env")}


class RevealedCase(Case, frozen=True, kw_only=True):
    """A case as its worker runs it, with its secrets filled in."""

    stored_id: str

    @property
    def id(self) -> str:
        return self.stored_id


def _with_secrets(group: CaseGroup) -> CaseGroup:
    case = group.case
    arguments = {name: own for name, own in passed_on(case).items() if name != "env"}
    if not variables_in(arguments):
        return group
    fields = structs.asdict(case) | revealed(arguments)
    return group.replace(case=RevealedCase(**fields, stored_id=case.id))


@dataclass(frozen=True)
class Channel:
    """A worker's end."""

    scratch: Scratch
    job: WorkerJob
    heartbeat: Heartbeat
    rank: int

    def assignments(self) -> Iterator[list[CaseGroup]]:
        """An assignment counts as done when the next one is asked for."""
        concealed = {name: own for name, own in self.job.spec.env if REFERENCE.search(own)}
        started = Started(recorded_variables(os.environ | concealed))
        for number in itertools.count(1):
            while (groups := read_json(self.scratch.assignment(number), list[CaseGroup])) is None:
                time.sleep(POLL_S)
            if not groups:
                return
            self.heartbeat.enter(Stage.START_UP)
            self.send(started)
            yield list(map(_with_secrets, groups))
            # A reader must never see DONE beside the number of a step.
            self.heartbeat.enter(Stage.GATHERING)
            self.heartbeat.enter(Stage.DONE, number)

    def send(self, message: Message) -> None:
        """Only rank 0's messages reach the supervisor."""
        if self.rank == 0:
            # A value of the wrong type fails this case here, and would end the run in the reader.
            from_json(text := to_json(message), type(message))
            with self.scratch.stream.open("a", encoding="utf-8") as stream:
                stream.write(text + "\n")

    def take_device(self) -> "torch.device":
        """Selects this rank's device, and binds the process to a GPU's NUMA node."""
        from ..measure.numa import bind_near
        from ..parallel.mesh import own_device

        device = own_device(self.job.spec.device)
        if device.type == "cuda":
            bind_near(
                device.index, self.job.placements[0].cpu_peers, self.job.placements[0].threads
            )
        return device

    def open_store(self) -> "torch.distributed.Store":
        """The one that all ranks share. From now on, a hung rank can list its collectives."""
        from ..measure.collective_log import serve_flight_recorder
        from ..parallel.mesh import file_store, tcp_store

        at, own = self.job.rendezvous, partial(self.scratch.of_rank, self.rank)
        store = tcp_store(at.address, at.port, at.name) if at else file_store(self.scratch.root)
        if self.job.spec.world_size > 1:
            serve_flight_recorder(own("ask"), own("recorded"))
        return store

    def join_ranks(self) -> "World":
        from ..parallel.mesh import join

        return join(self.take_device(), self.open_store(), self.job.spec.offloaded)


@dataclass(frozen=True)
class TorchrunCall:
    """What the agent is told to start. With `fork`, ranks are forked from the agent."""

    scratch: str
    options: list[str]
    environ: dict[str, str]
    fork: bool
    delay_s: float
