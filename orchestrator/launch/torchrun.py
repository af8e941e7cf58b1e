"""The ranks of one machine, started through torchrun."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import RequestError
from ..records import folder
from ..records.files import read_json
from ..records.machine import Machine
from . import variables
from .lifetime import finish_process, stop_process
from .scratch import Job, Scratch
from .state import RankState, Stack, capture_stack, log_stack, observe
from .watch import START_UP_S


class Torchrun:
    """The agent process. It first describes the machine, and becomes torchrun once it has a job.

    So the planner learns what hardware there is without importing torch, and torch is imported
    only once for both tasks.
    """

    def __init__(self, scratch: Scratch, device: str, function: str | None = None) -> None:
        """`function` is a name in torch that the agent is to look up."""
        self._scratch = scratch
        self._job: Job | None = None
        with scratch.agent_log.open("wb") as log:
            self._process = subprocess.Popen(
                variables.module_command("agent", scratch.root, os.getpid(), function or ""),
                env=variables.for_child(device),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C goes to the supervisor alone, which ends the rest in order.
                start_new_session=True,
            )

    def machine(self) -> Machine:
        deadline = time.monotonic() + START_UP_S
        while True:
            ended = self._process.poll() is not None
            if (data := read_json(self._scratch.machine)) is not None:
                break
            if ended or time.monotonic() > deadline:
                raise RequestError(f"torch does not start on this machine: {self._last_words()}")
            time.sleep(0.02)
        if "refusal" in data:
            raise RequestError(data["refusal"])
        return Machine.from_json(data)

    def start(self, job: Job, threads: int) -> None:
        self._job = job
        self._scratch.write_job(job)
        root = self._scratch.root
        arguments = [
            "--nnodes=1",
            f"--nproc-per-node={job.case.world_size}",
            "--max-restarts=0",
            # torchrun's own store would listen on every interface. A file needs no port at all.
            "--rdzv-backend=c10d",
            "--rdzv-conf=store_type=file",
            f"--rdzv-endpoint={root / 'rendezvous'}",
            f"--rdzv-id={root.name}",
            "--local-addr=127.0.0.1",
            f"--log-dir={root / 'elastic'}",
            "--no-python",
            *variables.module_command("worker", root, self._process.pid),
        ]
        environ = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS") or str(threads),
        }
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as order:
            order.write(json.dumps({"arguments": arguments, "environ": environ}).encode())

    def poll(self) -> list[RankState]:
        return [observe(self._scratch, rank) for rank in self._ranks]

    def stacks(self) -> dict[int, Stack]:
        assert self._job is not None
        stacks = {rank: capture_stack(self._scratch, rank) for rank in self._ranks}
        for rank, stack in stacks.items():
            log_stack(Path(self._job.folder), rank, stack)
        return stacks

    def launcher_fault(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        if code < 0:
            return f"torchrun was killed by signal {-code} ({signal.strsignal(-code)})."
        return f"torchrun ended with status {code} before its workers: {self._last_words()}"

    def finish(self) -> None:
        finish_process(self._process)

    def stop(self) -> None:
        if self._job is not None:
            with suppress(OSError):
                log = Path(self._job.folder, folder.LOGS, self._scratch.agent_log.name)
                shutil.copyfile(self._scratch.agent_log, log)
        stop_process(self._process)
        assert self._process.stdin is not None
        self._process.stdin.close()

    @property
    def _ranks(self) -> range:
        assert self._job is not None
        return range(self._job.case.world_size)

    def _last_words(self) -> str:
        lines = self._scratch.agent_log.read_text(errors="replace").strip().splitlines()
        return next((line for line in reversed(lines) if "Error" in line), "it gave no reason")


@contextmanager
def started(scratch: Scratch, device: str, function: str | None = None) -> Iterator[Torchrun]:
    """The agent, which with all that it starts is gone after the block."""
    torchrun = Torchrun(scratch, device, function)
    try:
        yield torchrun
    finally:
        torchrun.stop()
