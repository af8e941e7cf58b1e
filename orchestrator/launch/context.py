"""Who started this process, torchrun or srun, and its place among those that run the command."""

import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ..errors import RequestError
from ..settings.common import Launcher, Nodes, Slurm
from .monitor import START_UP_S


@dataclass(frozen=True, kw_only=True)
class LaunchContext:
    """`node` and `local` order the processes. They are None where the order of arrival decides."""

    by: Literal["torchrun", "srun", "hand"]
    size: int
    node: int | None = None
    local: int = 0
    # Whether each process stands for one rank, and not for a node.
    one_each: bool = False
    one_node: bool = False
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
            node=int(environ["GROUP_RANK"]),
            local=int(environ["LOCAL_RANK"]),
            one_each=True,
        )
    return slurm_step(environ)


# Below the range from which the kernel hands out ports.
FIRST_PORT, PORT_RANGE, PORT_CHOICES = 20_000, 9_000, 8
# Steps from here on are Slurm's own: the batch script, the extern step and salloc's shell.
FIRST_SPECIAL_STEP = 2**32 - 16


def slurm_step(environ: Mapping[str, str]) -> LaunchContext | None:
    """None outside srun, for one task, and in the shell of `srun --pty`."""
    number = environ.get("SLURM_STEP_ID", "")
    if not number.isdigit() or int(number) >= FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in environ:
        return None
    try:
        if (tasks := int(environ.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
            return None
        name = f"{environ['SLURM_JOB_ID']}.{number}.{restart_count(environ)}"
        # The ports are the same in every task, and other ones for a step beside this one.
        start, nodes = zlib.crc32(name.encode()), int(environ["SLURM_STEP_NUM_NODES"])
        return LaunchContext(
            by="srun",
            size=tasks,
            node=int(environ["SLURM_NODEID"]),
            local=int(environ["SLURM_LOCALID"]),
            one_each=tasks > nodes,
            one_node=nodes == 1,
            host=first_host(environ["SLURM_STEP_NODELIST"]),
            ports=tuple(FIRST_PORT + (start + 1013 * n) % PORT_RANGE for n in range(PORT_CHOICES)),
            token=name,
        )
    except (KeyError, ValueError) as error:
        raise RequestError(f"Slurm's variables do not give this task's rank: {error}.") from None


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


def restart_count(environ: Mapping[str, str]) -> int:
    return int(environ.get("SLURM_RESTART_COUNT") or 0)
