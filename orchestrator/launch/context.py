"""Who started this process, torchrun or srun, and its place among those that run the command."""

import itertools
import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from ..errors import RequestError
from ..settings.common import Launcher, Nodes, Slurm
from .monitor import START_UP_S


@dataclass(frozen=True, kw_only=True)
class LaunchContext:
    """`node` and `local` order the processes. `node` is None where host names decide."""

    by: Literal["torchrun", "srun", "hand"]
    size: int
    node: int | None = None
    local: int = 0
    # Whether each process stands for one rank, and not for a node.
    one_each: bool = False
    nodes: int = 1
    # Slurm's, in their order.
    node_names: tuple[str, ...] = ()
    # Where the leader listens: at the first free one of `ports`, for those who know `token`.
    host: str = ""
    ports: tuple[int, ...] = ()
    token: str = ""
    join_timeout_s: float = START_UP_S

    @property
    def known_to_follow(self) -> bool:
        return self.node is not None and (self.node, self.local) != (0, 0)


def find_context(launcher: Launcher) -> LaunchContext | None:
    """None for a process that is on its own."""
    place = _started_by()
    if place is not None and isinstance(launcher, Slurm | Nodes):
        raise RequestError(
            f"{place.by} has started this command {place.size} times, and launcher={launcher.name} "
            "would do its work in each. Leave out one of the two."
        )
    if isinstance(launcher, Nodes) and launcher.nodes > 1:
        host, port = launcher.address
        return LaunchContext(
            by="hand",
            size=launcher.nodes,
            nodes=launcher.nodes,
            node=launcher.node_rank,
            host=host,
            ports=(port,),
            token=f"{launcher.rdzv_id} of {launcher.nodes} nodes",
            join_timeout_s=launcher.join_timeout_s,
        )
    return place


def speaks() -> bool:
    """False in the processes of an srun or a torchrun that leave the talking to the first."""
    place = _started_by()
    return place is None or not place.known_to_follow


def _started_by() -> LaunchContext | None:
    environ = os.environ
    if all(name in environ for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_WORLD_SIZE")):
        return LaunchContext(
            by="torchrun",
            size=int(environ["WORLD_SIZE"]),
            nodes=int(environ.get("GROUP_WORLD_SIZE", 1)),
            node=int(environ["GROUP_RANK"]),
            # Under --virtual-local-rank, LOCAL_RANK is 0 everywhere.
            local=int(environ["RANK"]),
            one_each=True,
        )
    return slurm_step(environ)


# Below the range from which the kernel hands out ports.
FIRST_PORT, PORT_RANGE, PORT_CHOICES = 20_000, 9_000, 8
# Steps from here on are Slurm's own: the batch script, the extern step and salloc's shell.
FIRST_SPECIAL_STEP = 2**32 - 16


def in_srun_task(environ: Mapping[str, str]) -> bool:
    """False in a batch script, and in the shell of salloc or `srun --pty`."""
    number = environ.get("SLURM_STEP_ID", "")
    if not number.isdigit() or int(number) >= FIRST_SPECIAL_STEP:
        return False
    # Every step that such a shell starts inherits the variable, but its tasks have no terminal.
    if "SLURM_PTY_PORT" not in environ:
        return True
    try:
        return psutil.Process(int(environ["SLURM_TASK_PID"])).terminal() is None
    except (KeyError, psutil.Error):
        # A container does not see the task.
        return psutil.Process().terminal() is None


def slurm_step(environ: Mapping[str, str]) -> LaunchContext | None:
    """None outside srun, for one task, and in the shell of `srun --pty`."""
    if not in_srun_task(environ):
        return None
    try:
        if (tasks := int(environ.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
            return None
        name = f"{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}.{restart_count(environ)}"
        # The ports are the same in every task, and other ones for a step beside this one.
        start, nodes = zlib.crc32(name.encode()), int(environ["SLURM_STEP_NUM_NODES"])
        names = expand_hosts(environ["SLURM_STEP_NODELIST"])
        return LaunchContext(
            by="srun",
            size=tasks,
            node=int(environ["SLURM_NODEID"]),
            local=int(environ["SLURM_LOCALID"]),
            one_each=tasks > nodes,
            nodes=nodes,
            node_names=tuple(names),
            host=names[0],
            ports=tuple(FIRST_PORT + (start + 1013 * n) % PORT_RANGE for n in range(PORT_CHOICES)),
            token=name,
        )
    except (KeyError, ValueError) as error:
        raise RequestError(f"Slurm's variables do not give this task's rank: {error}.") from None


def expand_hosts(hostlist: str) -> list[str]:
    """The names in a list such as `gpu[07-09,12],big1`."""
    names: list[str] = []
    for pattern in re.split(r",(?![^\[]*\])", hostlist):
        parts = enumerate(re.split(r"[\[\]]", pattern))
        choices = (_numbers(part) if at % 2 else [part] for at, part in parts)
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(text: str) -> list[str]:
    spans = (span.split("-") for span in text.split(","))
    return [str(n).zfill(len(s[0])) for s in spans for n in range(int(s[0]), int(s[-1]) + 1)]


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


def restart_count(environ: Mapping[str, str]) -> int:
    return int(environ.get("SLURM_RESTART_COUNT") or 0)
