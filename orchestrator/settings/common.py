"""The settings that every kind of benchmark has, and those of its launcher."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..errors import RequestError
from ..workloads.base import REQUIRED, setting
from .env import as_variables

TORCHRUN_PORT = 29400
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", re.IGNORECASE)
_ENDPOINT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^\s:/]+))(?::(?P<port>\d{1,5}))?")
Auto = Literal["auto"]
BURN_IN = "After the timed steps, go on for so many seconds, in windows that are saved as they end."
PROFILE = "Write traces and list the top kernels, from a pass that is not timed."
MAX_CASES = 100_000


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
    node_rank: int | None = setting(
        None, "This node's position; 0 is the endpoint's. null: by host name.", minimum=0
    )
    join_timeout_s: float = setting(600.0, "How long to wait for the other nodes.", above=0)

    def __post_init__(self) -> None:
        if (self.node_rank or 0) >= self.nodes:
            raise RequestError(f"launcher.node_rank must be below launcher.nodes={self.nodes}.")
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
    mem: str | None = setting(None, "Memory per node, such as 200G. null: all, if exclusive.")
    exclusive: bool = setting(True, "Keep other jobs off the nodes, as they disturb timings.")
    time: str | None = setting(None, "Limit of each job: minutes, H:M:S or D-H:M:S.")
    requeue: bool = setting(True, "Near the time limit, requeue a job that has made progress.")
    partition: str | None = setting(None, "As for sbatch.")
    account: str | None = setting(None, "As for sbatch.")
    qos: str | None = setting(None, "As for sbatch.")
    constraint: str | None = setting(None, "As for sbatch.")
    job_name: str = setting("orchestrator", "As for sbatch.")
    sbatch_args: tuple[str, ...] = setting((), "More options of sbatch, each as --NAME=VALUE.")
    setup: tuple[str, ...] = setting((), "Shell lines to run first, such as module load.")
    srun_args: tuple[str, ...] = setting((), "More options of srun, such as --container-image=X.")
    container: tuple[str, ...] = setting((), "Arguments before python, such as [apptainer,exec,X].")
    python: str | None = setting(None, "The Python of the job. null: this one.")
    jobs: int = setting(100, "The most jobs that a sweep is divided into.", minimum=1)
    concurrency: int = setting(4, "The most jobs of a sweep that run at once.", minimum=1)
    wait: bool = setting(False, "Wait for the jobs, and print the results.")

    def __post_init__(self) -> None:
        for name in ("sbatch_args", "srun_args"):
            object.__setattr__(self, name, _rejoined(getattr(self, name)))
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


def _rejoined(arguments: Sequence[str]) -> tuple[str, ...]:
    """A list is cut at every comma, also at the one in --container-mounts=/a:/a,/b:/b."""
    whole: list[str] = []
    for at, argument in enumerate(arguments):
        if not whole or not re.match(r"-[\w-]+=", whole[-1]) or argument.startswith("-"):
            whole.append(argument)
        elif shutil.which(argument):
            # A program that srun is to put around Python, with its own arguments.
            return (*whole, *arguments[at:])
        else:
            whole[-1] += f",{argument}"
    return tuple(whole)


Launcher = Local | Nodes | Slurm


@dataclass(frozen=True, kw_only=True)
class CommonConfig:
    """Each kind's config adds its own settings to these."""

    device: Literal["auto", "cuda", "cpu", "accelerator"] = setting(
        "auto", "auto takes a CUDA GPU if there is one. accelerator: any vendor's, by wall clock."
    )
    seed: int = setting(0, "Seed of the weights and the data.", minimum=0, maximum=2**32 - 1)
    timeout_s: float | None = setting(
        None, "Limit of a case, without start-up and compilation. null: a 300 s stall.", above=0
    )
    compile_timeout_s: float = setting(3600.0, "Time limit of compilation.", above=0)
    peak_tflops: float | None = setting(
        None, "One device's peak TFLOP/s, for MFU and rooflines. null: the data sheet's.", above=0
    )
    env: dict[str, str] | None = setting(
        None,
        "Environment variables for the workers, as in env.NCCL_ALGO=Ring.",
        parse=as_variables,
        takes="text for each name",
    )
    replicates: int = setting(1, "Launches of each case, in fresh processes.", minimum=1)
    launcher: Launcher = field(default_factory=Local)
    dry_run: bool = setting(False, "Print the planned cases and run nothing.")
    out: str | None = setting(None, "Folder for the results. null: a dated one under runs/.")
