"""What Slurm's variables say about the job that this process is in."""

import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import RequestError
from ..plan import saved
from ..plan.request import Request
from ..records import folder
from ..records.files import read_json, write_json

# Below the range from which the kernel hands out ports.
FIRST_PORT, PORT_RANGE, PORT_CHOICES = 20_000, 9_000, 8
# Steps from here on are Slurm's own: the batch script, the extern step and salloc's shell.
FIRST_SPECIAL_STEP = 2**32 - 16


@dataclass(frozen=True)
class Step:
    """An srun of several tasks, as one of them sees it."""

    name: str
    tasks: int
    nodes: int
    node: int
    local: int
    first_node: str

    @property
    def ports(self) -> tuple[int, ...]:
        """The same in every task, and other ones for a step beside this one."""
        start = zlib.crc32(self.name.encode())
        return tuple(FIRST_PORT + (start + 1013 * n) % PORT_RANGE for n in range(PORT_CHOICES))


def step(environ: Mapping[str, str]) -> Step | None:
    """None outside srun, for one task, and in the shell of `srun --pty`."""
    number = environ.get("SLURM_STEP_ID", "")
    if not number.isdigit() or int(number) >= FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in environ:
        return None
    try:
        if (tasks := int(environ.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
            return None
        return Step(
            name=f"{environ['SLURM_JOB_ID']}.{number}.{_restarts(environ)}",
            tasks=tasks,
            nodes=int(environ["SLURM_STEP_NUM_NODES"]),
            node=int(environ["SLURM_NODEID"]),
            local=int(environ["SLURM_LOCALID"]),
            first_node=first_host(environ["SLURM_STEP_NODELIST"]),
        )
    except (KeyError, ValueError) as error:
        raise RequestError(
            f"Cannot tell this task's place from Slurm's variables: {error}."
        ) from None


def first_host(hostlist: str) -> str:
    """The first name in a list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hostlist).split(",")[0]


def address_of(node: str) -> str:
    """A node's name need not resolve, and a container may have no scontrol to ask."""
    if own := os.getenv("MASTER_ADDR"):
        return own
    with suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "--oneliner", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        if match := re.search(r"\bNodeAddr=(\S+)", shown):
            return match[1]
    return node


def unused_nodes() -> str | None:
    environ = os.environ
    nodes = environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes == "1" or "SLURM_STEP_NODELIST" in environ or "TORCHELASTIC_RUN_ID" in environ:
        return None
    return f"This job has {nodes} nodes, and the run uses one. Start it with srun to use all."


def mark(path: Path) -> None:
    """Notes which job a folder is of, so that the job finds it again after a requeue."""
    if job := os.getenv("SLURM_JOB_ID"):
        write_json(path / folder.OWN_JOB, {"job": job, "restarts": _restarts(os.environ)})


def before_requeue(request: Request) -> Path | None:
    """The folder in which this very job has started on this very request."""
    job, restarts, out = os.getenv("SLURM_JOB_ID"), _restarts(os.environ), request.shared.out
    if job is None or not restarts:
        return None
    for path in sorted(folder.DEFAULT_PARENT.glob("*")) if out is None else [Path(out)]:
        with suppress(OSError, ValueError):
            own = read_json(path / folder.OWN_JOB)
            mine = own is not None and own["job"] == job and own["restarts"] < restarts
            if mine and saved.load_request(path) == request:
                mark(path)
                return path
    return None


def _restarts(environ: Mapping[str, str]) -> int:
    return int(environ.get("SLURM_RESTART_COUNT") or 0)
