"""Starts the ranks that one process of the user's launcher looks after."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..launch import variables
from ..launch.lifetime import finish_process, stop_process
from ..launch.scratch import Job, Scratch
from ..launch.state import Exit
from ..plan.seating import Seat
from ..records.files import write_json


@dataclass(frozen=True)
class Address:
    """Where this node finds the store, and through which interface."""

    host: str
    port: int
    interface: str | None


class Keepers:
    """Each gets the variables that torchrun would give it."""

    def __init__(self, site: Scratch, job: Job, seats: Sequence[Seat], address: Address) -> None:
        shared = any(seat.shared_device for seat in seats)
        self.scratch = site.for_job(replace(job, shared_device=shared))
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        # Left alone, gloo goes by the host's name, which often resolves to loopback.
        environ = {"GLOO_SOCKET_IFNAME": address.interface} if address.interface else {}
        environ |= variables.for_child()
        for seat in seats:
            place = {
                "RANK": seat.rank,
                "WORLD_SIZE": job.need.world_size,
                "LOCAL_RANK": seat.local_rank,
                "LOCAL_WORLD_SIZE": seat.local_ranks,
                "GROUP_RANK": seat.node,
                "MASTER_ADDR": address.host,
                "MASTER_PORT": address.port,
            }
            self._processes[seat.rank] = subprocess.Popen(
                variables.module_command("worker", self.scratch.root, os.getpid()),
                env=environ | {k: str(v) for k, v in place.items()} | variables.at_start(job, seat),
                start_new_session=True,
            )

    def fault(self) -> None:
        """A keeper that was killed itself is its rank's fault, and none of the launcher."""
        for rank, process in self._processes.items():
            if process.poll() is not None and not self.scratch.exit(rank).exists():
                write_json(self.scratch.exit(rank), Exit(process.returncode))

    def finish(self) -> None:
        finish_process(*self._processes.values())

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            stop_process(process)
