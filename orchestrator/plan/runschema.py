"""The settings of a whole run: where it is launched, and what it searches for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from ..errors import RequestError
from ..workloads.base import REQUIRED, setting

Objective = Literal["tokens_per_s", "samples_per_s", "tokens_per_s_per_device", "step_ms", "memory"]
TORCHRUN_PORT = 29400
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", re.IGNORECASE)
_ENDPOINT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^\s:/]+))(?::(?P<port>\d{1,5}))?")


@dataclass(frozen=True, kw_only=True)
class Local:
    name: Literal["local"] = setting("local", "The launcher.")


@dataclass(frozen=True, kw_only=True)
class Nodes:
    name: Literal["nodes"] = setting("nodes", "The launcher.")
    nodes: int = setting(REQUIRED, "How many nodes run this command.", minimum=1)
    rdzv_endpoint: str = setting(
        REQUIRED, f"HOST or HOST:PORT of the node that leads. The port defaults to {TORCHRUN_PORT}."
    )
    rdzv_id: str = setting("none", "Only nodes with the same id join each other.")
    join_timeout_s: float = setting(600.0, "How long to wait for the other nodes.", above=0)

    def __post_init__(self) -> None:
        if not 0 < self.address[1] < 2**16:
            raise RequestError(f"launcher.rdzv_endpoint={self.rdzv_endpoint} has no valid port.")

    @property
    def address(self) -> tuple[str, int]:
        match = _ENDPOINT.fullmatch(self.rdzv_endpoint.strip())
        if match is None:
            raise RequestError(f"launcher.rdzv_endpoint={self.rdzv_endpoint} is not HOST:PORT.")
        return match["v6"] or match["host"], int(match["port"] or TORCHRUN_PORT)


@dataclass(frozen=True, kw_only=True)
class Slurm:
    name: Literal["slurm"] = setting("slurm", "The launcher.")
    nodes: int = setting(1, "Nodes of each job.", minimum=1)
    gpus_per_node: str | None = setting(None, "A number, or TYPE:NUMBER.")
    cpus_per_node: int | None = setting(None, "null: all that the job is given.", minimum=1)
    mem: str | None = setting(None, "Memory of each node, such as 200G.")
    exclusive: bool = setting(True, "Keep other jobs off the nodes, as they disturb timings.")
    time: str | None = setting(None, "Limit of each job: minutes, H:M:S or D-H:M:S.")
    partition: str | None = setting(None, "As for sbatch.")
    account: str | None = setting(None, "As for sbatch.")
    qos: str | None = setting(None, "As for sbatch.")
    constraint: str | None = setting(None, "As for sbatch.")
    job_name: str = setting("orchestrator", "As for sbatch.")
    sbatch_args: tuple[str, ...] = setting((), "More options of sbatch, each as --NAME=VALUE.")
    setup: tuple[str, ...] = setting((), "Shell lines to run first, such as module load.")
    srun_args: tuple[str, ...] = setting((), "More options of srun, such as --container-image=X.")
    container: tuple[str, ...] = setting((), "Words before python, such as [apptainer,exec,X].")
    python: str | None = setting(None, "The Python of the job. null: this one.")
    jobs: int = setting(100, "The most jobs that a sweep is divided into.", minimum=1)
    concurrency: int = setting(4, "The most jobs of a sweep that run at once.", minimum=1)
    wait: bool = setting(False, "Wait for the jobs, and print the results.")

    def __post_init__(self) -> None:
        if self.time is not None and not _TIME.fullmatch(self.time):
            raise RequestError(
                f"launcher.time={self.time} is not a time that Slurm reads. Write minutes, "
                "H:M:S or D-H:M:S."
            )
        for name, value in vars(self).items():
            words = value if isinstance(value, tuple) else [value]
            if name != "setup" and any(isinstance(w, str) and not w.isprintable() for w in words):
                raise RequestError(f"launcher.{name} holds a line break or a control character.")
        for word in self.sbatch_args:
            if not re.match(r"--[a-z][a-z-]*(=|$)", word):
                raise RequestError(f"launcher.sbatch_args has {word}. Write --NAME=VALUE.")


@dataclass(frozen=True, kw_only=True)
class Search:
    memory_limit_gib: float | None = setting(
        None, "The most memory of a rank. null: all of a GPU; on CPU 40% of the host's.", above=0
    )
    memory: Literal["allocated", "reserved"] = setting(
        "allocated", "The peak on a GPU that the limit is for. On CPU it is resident memory."
    )
    max_batch_size: int | None = setting(
        None, "null: 4096; for search=best 512 on a GPU and 32 on CPU.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class LargestBatch(Search):
    name: Literal["batch"] = setting("batch", "The search.")


@dataclass(frozen=True, kw_only=True)
class Best(Search):
    name: Literal["best"] = setting("best", "The search.")
    objective: Objective = setting("tokens_per_s", "A rate to raise, or a time or peak to lower.")
    trials: int = setting(30, "The most configurations to run.", minimum=1)
    finalists: int = setting(3, "How many of the best are run again to decide.", minimum=0)


Launcher = Local | Nodes | Slurm
