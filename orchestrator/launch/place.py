"""Whether this process is one of several that run the same command, and how they meet."""

import os
from dataclasses import dataclass
from typing import Literal

from ..errors import RequestError
from ..plan.runschema import Launcher, Nodes, Slurm
from ..slurm import inside
from .watch import START_UP_S


@dataclass(frozen=True, kw_only=True)
class Place:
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


def find_place(launcher: Launcher) -> Place | None:
    """None for a process that is on its own."""
    place = _started_by()
    if place is not None and isinstance(launcher, Slurm | Nodes):
        raise RequestError(
            f"{place.by} has started this command {place.size} times, and launcher={launcher.name} "
            "would do its work in each. Leave out one of the two."
        )
    if isinstance(launcher, Nodes) and launcher.nodes > 1:
        host, port = launcher.address
        return Place(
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


def _started_by() -> Place | None:
    environ = os.environ
    if all(name in environ for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_WORLD_SIZE")):
        return Place(
            by="torchrun",
            size=int(environ["WORLD_SIZE"]),
            node=int(environ["GROUP_RANK"]),
            local=int(environ["LOCAL_RANK"]),
            one_each=True,
        )
    if (step := inside.step(environ)) is None:
        return None
    return Place(
        by="srun",
        size=step.tasks,
        node=step.node,
        local=step.local,
        one_each=step.tasks > step.nodes,
        one_node=step.nodes == 1,
        host=step.first_node,
        ports=step.ports,
        token=step.name,
    )
