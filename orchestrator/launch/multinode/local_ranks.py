"""Starts the ranks that one process of the user's launcher looks after."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...results.files import write_json
from .. import variables
from ..blame import Exit
from ..lifetime import finish_process, stop_process
from ..placement import RankPlacement
from ..protocol import Scratch, WorkerJob


@dataclass(frozen=True)
class Address:
    """Where this node finds the store, and through which interface."""

    host: str
    port: int
    interface: str | None


class LocalRanks:
    """Each gets the variables that torchrun would give it."""

    def __init__(
        self, site: Scratch, job: WorkerJob, placements: Sequence[RankPlacement], address: Address
    ) -> None:
        shared = any(own.shared_device for own in placements)
        self.scratch = site.for_job(replace(job, shared_device=shared))
        self.ranks = [own.rank for own in placements]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        # Left alone, gloo goes by the host's name, which often resolves to loopback.
        environ = {"GLOO_SOCKET_IFNAME": address.interface} if address.interface else {}
        environ |= variables.for_child()
        for own in placements:
            place = {
                "RANK": own.rank,
                "WORLD_SIZE": job.spec.world_size,
                "LOCAL_RANK": own.local_rank,
                "LOCAL_WORLD_SIZE": own.local_ranks,
                "GROUP_RANK": own.node,
                "MASTER_ADDR": address.host,
                "MASTER_PORT": address.port,
            }
            self._processes[own.rank] = subprocess.Popen(
                variables.module_command("launch.worker", self.scratch.root, os.getpid()),
                env=environ | {k: str(v) for k, v in place.items()} | variables.at_start(job, own),
                start_new_session=True,
            )

    def failure(self) -> None:
        """A reaper that was killed itself counts as a crash of its rank, not of the launcher."""
        for rank, process in self._processes.items():
            if process.poll() is not None and not self.scratch.of_rank(rank, "exit").exists():
                write_json(self.scratch.of_rank(rank, "exit"), Exit(process.returncode))

    def finish(self) -> None:
        finish_process(*self._processes.values())

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            stop_process(process)
