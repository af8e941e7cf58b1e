"""Rank placement: the nodes of a run, and which rank goes on which node and GPU."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..errors import Infeasible
from ..results.machine import Machine
from ..results.stats import grouped

CPU_RANKS = 2


@dataclass(frozen=True)
class Member:
    """One process that the user's launcher started. `cpus` are those that it is bound to."""

    node: int
    machine: Machine
    cpus: tuple[int, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # Slurm's variables that say what the job has on its node.
    granted: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RankPlacement:
    rank: int
    member: int
    node: int
    local_rank: int
    local_ranks: int
    threads: int
    # The local ranks that have the same CPUs, with this one.
    cpu_peers: tuple[int, ...]
    shared_device: bool


@dataclass(frozen=True)
class Allocation:
    """Members in the order of their nodes. Each has a whole node, or with `one_each` one rank."""

    members: tuple[Member, ...]
    one_each: bool = False

    @classmethod
    def of(cls, machine: Machine) -> "Allocation":
        return cls((Member(0, machine),))

    @property
    def machine(self) -> Machine:
        """Rank 0's node, with the cores of all members on it."""
        first = self.members[0]
        bindings = {m.cpus: m.machine.cores for m in self.members if m.node == first.node}
        cores = min(sum(bindings.values()), len(set().union(*bindings)))
        return first.machine if len(bindings) == 1 else replace(first.machine, cores=cores)

    def device_for(self, asked: str) -> str:
        return asked if asked != "auto" else "cuda" if self.machine.gpus else "cpu"

    def usual_ranks(self, device: str) -> int:
        if self.one_each:
            return len(self.members)
        if device == "accelerator":
            return sum(len(member.machine.accelerators) for member in self.members) or 1
        if device == "cuda":
            return sum(len(member.machine.gpus) for member in self.members) or 1
        return CPU_RANKS if len(self.members) == 1 else len(self.members)

    def place(self, cuda: bool, ranks: int) -> list[RankPlacement]:
        """GPUs are filled node by node. Ranks on the CPU, or beyond the GPUs, are spread evenly."""
        owners = [at for at, count in enumerate(self._counts(cuda, ranks)) for _ in range(count)]
        members = [self.members[number] for number in owners]
        per_node = Counter(member.node for member in members)
        local_ranks = [rank for count in per_node.values() for rank in range(count)]
        bound = grouped(range(ranks), lambda rank: (members[rank].node, members[rank].cpus))
        peers = {key: tuple(local_ranks[rank] for rank in own) for key, own in bound.items()}
        gpus = list(map(_gpu, members, local_ranks)) if cuda else []
        shared = len(set(gpus)) < len(gpus)
        return [
            RankPlacement(
                rank=rank,
                member=owners[rank],
                node=member.node,
                local_rank=local_ranks[rank],
                local_ranks=per_node[member.node],
                threads=max(1, member.machine.cores // len(peers[member.node, member.cpus])),
                cpu_peers=peers[member.node, member.cpus],
                shared_device=shared,
            )
            for rank, member in enumerate(members)
        ]

    def refuse_oversubscription(self, device: str, ranks: int, allowed: bool) -> None:
        cuda = device == "cuda"
        first = self.place(cuda, ranks)[0]
        crowded = first.shared_device if cuda else first.local_ranks > self.machine.cores
        if device == "accelerator":
            refuse_without_accelerators(self.machine, first.local_ranks)
        elif crowded and not allowed:
            what = "GPUs" if cuda else "cores"
            raise Infeasible(f"{ranks} ranks have too few {what}, and oversubscribe=false.")

    def _counts(self, cuda: bool, ranks: int) -> list[int]:
        size = len(self.members)
        if self.one_each and ranks > size:
            cause = f"world_size={ranks} contradicts the {size} ranks that were started."
            raise Infeasible(cause, "Leave it out.")
        rooms = [1 if self.one_each else len(m.machine.gpus) * cuda for m in self.members]
        if ranks > sum(rooms):
            return [ranks // size + (number < ranks % size) for number in range(size)]
        counts = []
        for room in rooms:
            counts.append(min(room, ranks))
            ranks -= counts[-1]
        return counts


def refuse_without_accelerators(machine: Machine, ranks: int) -> None:
    if (count := len(machine.accelerators)) < ranks:
        raise Infeasible(
            f"device=accelerator needs a device for each rank, so {ranks} on {machine.host}, and "
            f"torch.accelerator has {count}."
        )


def _gpu(member: Member, local_rank: int) -> object:
    if not (gpus := member.machine.gpus):
        host, why = member.machine.host, member.machine.why_no_gpu
        raise Infeasible(f"device=cuda needs a GPU on {host}, and {why}.", "Use device=cpu.")
    index = local_rank % len(gpus)
    return gpus[index].uuid or (member.node, index)
