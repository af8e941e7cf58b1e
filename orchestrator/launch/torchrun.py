"""The ranks of one machine, started through torchrun."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..display.text import joined
from ..errors import RequestError
from ..results.files import read_json, to_json
from ..results.machine import Machine
from . import variables
from .lifetime import CLEAN_EXIT_S, EXIT_WAIT_S, kill_descendants, stop_process
from .monitor import START_UP_S
from .placement import Allocation
from .pool import SiteNeeds, WorkerGroup
from .protocol import Scratch, TorchrunCall, WorkerJob, new_scratch
from .variables import module_command

_MachineOrRefusal: Any = Machine | str
# Nodes join c10d's rendezvous by compare-and-set. If all come at once, the retries grow with the
# square of their number.
STAGGER_S = 0.015


class LocalSite:
    """The agent process. It first describes the machine, and then runs a torchrun for each job.

    So the planner learns what hardware there is without importing torch, and torch is imported
    only once for all of that.
    """

    def __init__(self, scratch: Scratch, cpu_only: bool, functions: Sequence[str]) -> None:
        """`functions` are names in torch that the agent is to look up."""
        self._scratch, self._cpu_only = scratch, cpu_only
        self._agent = self._new_agent(functions)

    @cached_property
    def allocation(self) -> Allocation:
        return Allocation.of(self._wait_for_machine())

    def start(self, job: WorkerJob) -> WorkerGroup:
        placements = self.allocation.place(job.spec.device == "cuda", job.spec.world_size)
        return self.launch(replace(job, placements=placements))

    def own_log(self) -> bytes:
        return self._scratch.agent_log.read_bytes()

    def close(self) -> None:
        stop_process(self._agent)
        assert self._agent.stdin is not None
        with suppress(BrokenPipeError):
            self._agent.stdin.close()

    def _new_agent(self, functions: Sequence[str]) -> subprocess.Popen[bytes]:
        self._scratch.machine.unlink(missing_ok=True)
        with self._scratch.agent_log.open("ab") as log:
            return subprocess.Popen(
                module_command("launch.agent", self._scratch.root, os.getpid(), *functions),
                env=variables.for_child(self._cpu_only),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C goes to the supervisor alone, which ends the rest in order.
                start_new_session=True,
            )

    def _wait_for_machine(self) -> Machine:
        deadline = time.monotonic() + START_UP_S
        while True:
            ended = self._agent.poll() is not None
            if (data := read_json(self._scratch.machine, _MachineOrRefusal)) is not None:
                break
            if ended or time.monotonic() > deadline:
                words = _last_words(self._scratch)
                raise RequestError(f"torch does not start on this machine: {words}")
            time.sleep(0.02)
        if isinstance(data, str):
            raise RequestError(data)
        return data

    def launch(self, job: WorkerJob) -> WorkerGroup:
        """Runs torchrun for the ranks that `job` places here."""
        if self._agent.poll() is not None:
            self.close()
            self._agent = self._new_agent(())
            self._wait_for_machine()
        scratch, first = self._scratch.for_job(job), job.placements[0]
        options = [
            f"--nproc-per-node={len(job.placements)}",
            "--max-restarts=0",
            "--rdzv-backend=c10d",
            *rendezvous_options(job, scratch),
            f"--log-dir={scratch.root / 'elastic'}",
            "--no-python",
        ]
        environ = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | variables.at_start(job, first)
        fork = self._cpu_only and variables.allow_forking(job, first)
        call = TorchrunCall(str(scratch.root), options, environ, fork, first.member * STAGGER_S)
        assert self._agent.stdin is not None
        with suppress(BrokenPipeError):
            self._agent.stdin.write(to_json(call).encode() + b"\n")
            self._agent.stdin.flush()
        name = joined("torchrun", job.rendezvous and f"on {self.allocation.machine.host}")
        ranks = [own.rank for own in job.placements]
        return WorkerGroup(
            scratch, ranks, _Launch(name, ranks, self._agent, scratch, self._scratch)
        )


def rendezvous_options(job: WorkerJob, scratch: Scratch) -> list[str]:
    if (own := job.rendezvous) is None:
        # torchrun's own store would listen on every interface. A file needs no port at all.
        return [
            "--nnodes=1",
            "--rdzv-conf=store_type=file",
            f"--rdzv-endpoint={scratch.root / 'rendezvous'}",
            f"--rdzv-id={scratch.root.name}",
            "--local-addr=127.0.0.1",
        ]
    member, host = (
        job.placements[0].member,
        f"[{own.address}]" if ":" in own.address else own.address,
    )
    return [
        f"--nnodes={own.agents}",
        # Our own beats find a lost node. torchrun's would also drop one whose clock is behind.
        "--rdzv-conf=is_host=false,keep_alive_interval=604800",
        f"--rdzv-endpoint={host}:{own.port}",
        f"--rdzv-id={own.name}",
        # c10d orders the nodes by this text, and uses only the first as an address.
        f"--local-addr={f'~{member:06}' if member else own.address}",
    ]


@dataclass(frozen=True)
class _Launch:
    """One torchrun below the agent."""

    name: str
    ranks: Sequence[int]

    agent: subprocess.Popen[bytes]
    scratch: Scratch
    site: Scratch

    def failure(self) -> str | None:
        if (code := self._code()) is None or self._all_exited():
            return None
        if code < 0:
            return f"{self.name} was killed by signal {-code} ({signal.strsignal(-code)})."
        return f"{self.name} ended with status {code} before its workers: {_last_words(self.site)}"

    def finish(self) -> None:
        deadline = time.monotonic() + CLEAN_EXIT_S
        while self._code() is None and not self._all_exited() and time.monotonic() < deadline:
            time.sleep(0.02)

    def stop(self) -> None:
        deadline = time.monotonic() + EXIT_WAIT_S
        while self._code() is None:
            if time.monotonic() > deadline:
                stop_process(self.agent)
            else:
                kill_descendants(self.agent.pid)
                time.sleep(0.02)

    def _all_exited(self) -> bool:
        return all(self.scratch.of_rank(rank, "exit").exists() for rank in self.ranks)

    def _code(self) -> int | None:
        code = read_json(self.scratch.ended, int)
        return self.agent.poll() if code is None else code


def _last_words(scratch: Scratch) -> str:
    lines = scratch.agent_log.read_text(errors="replace").strip().splitlines()
    return next((line for line in reversed(lines) if "Error" in line), "it gave no reason")


@contextmanager
def started(needs: SiteNeeds) -> Iterator[LocalSite]:
    """This machine. The agent and all that it starts are gone after the block."""
    with new_scratch() as scratch:
        site = LocalSite(scratch, needs.cpu_only, needs.functions)
        try:
            yield site
        finally:
            site.close()
