"""The files through which a supervisor and the processes on its node talk."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..plan.schedule import Need
from ..records.files import read_json, write_json
from .storage import local_temp


@dataclass(frozen=True)
class Job:
    """What workers are started for. `store_prefix` is set where they meet in a TCP store."""

    need: Need
    # The directory that the user's relative paths start from.
    home: str
    shared_device: bool = False
    store_prefix: str | None = None
    # The run's folder, for the files that workers write themselves.
    folder: str | None = None

    @property
    def files(self) -> Path | None:
        """Only the first launch of a case writes any."""
        return None if self.folder is None or self.need.replicate else Path(self.folder)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Job":
        env = tuple((name, value) for name, value in data["need"]["env"])
        return cls(**{**data, "need": Need(**{**data["need"], "env": env})})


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

    def order(self, number: int) -> Path:
        return self.root / f"order{number}.json"

    def beacon(self, rank: int) -> Path:
        return self.root / f"rank{rank}.beacon"

    def error(self, rank: int) -> Path:
        return self.root / f"rank{rank}.error.json"

    def exit(self, rank: int) -> Path:
        return self.root / f"rank{rank}.exit.json"

    def stack(self, rank: int) -> Path:
        return self.root / f"rank{rank}.stack"

    def log(self, rank: int) -> Path:
        return self.root / f"rank{rank}.log"

    def for_job(self, job: Job) -> "Scratch":
        """A folder of their own for one set of workers."""
        scratch = Scratch(Path(tempfile.mkdtemp(prefix="crew-", dir=self.root)))
        write_json(scratch.root / "job.json", job)
        scratch.stream.touch()
        return scratch

    def read_job(self) -> Job:
        return Job.from_json(read_json(self.root / "job.json"))


@contextmanager
def new_scratch() -> Iterator[Scratch]:
    """A private folder on this node, removed afterwards."""
    with tempfile.TemporaryDirectory(
        prefix="orchestrator-", dir=local_temp(), ignore_cleanup_errors=True
    ) as root:
        yield Scratch(Path(root))
