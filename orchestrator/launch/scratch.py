"""The files through which a supervisor and the processes on its node talk."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..records.case import Case
from ..records.files import read_json, write_json
from ..records.group import Group
from .storage import local_temp


@dataclass(frozen=True)
class Job:
    """What a worker is to do. `store_prefix` is set when it joins the user's own torchrun."""

    case: Case
    folder: str
    shared_device: bool
    store_prefix: str | None = None
    # Of an operator. `case` is then that of the first.
    groups: tuple[Group, ...] = ()


@dataclass(frozen=True)
class Scratch:
    root: Path

    @property
    def machine(self) -> Path:
        return self.root / "machine.json"

    @property
    def gathered(self) -> Path:
        return self.root / "gathered.json"

    @property
    def stream(self) -> Path:
        return self.root / "stream.jsonl"

    @property
    def agent_log(self) -> Path:
        return self.root / "torchrun.log"

    def beacon(self, rank: int) -> Path:
        return self.root / f"rank{rank}.beacon"

    def error(self, rank: int) -> Path:
        return self.root / f"rank{rank}.error.json"

    def exit(self, rank: int) -> Path:
        return self.root / f"rank{rank}.exit.json"

    def stack(self, rank: int) -> Path:
        return self.root / f"rank{rank}.stack"

    def write_job(self, job: Job) -> None:
        write_json(self.root / "job.json", job)

    def read_job(self) -> Job:
        data = read_json(self.root / "job.json")
        groups = tuple(map(Group.from_json, data["groups"]))
        return Job(**{**data, "case": Case.from_json(data["case"]), "groups": groups})


@contextmanager
def new_scratch() -> Iterator[Scratch]:
    """A private folder on this node, removed afterwards."""
    with tempfile.TemporaryDirectory(
        prefix="orchestrator-", dir=local_temp(), ignore_cleanup_errors=True
    ) as root:
        yield Scratch(Path(root))
