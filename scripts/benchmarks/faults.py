"""Injects seeded faults into a sweep on three separate hosts, and resumes it whenever it ends.

    python scripts/benchmarks/faults.py [--faults 100] [--seed 0]

Needs the right to make network namespaces. Exit status 1 if a record is lost or doubled, a
process is left after 60 s, or a failure names the wrong host or rank.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from scripts.benchmarks.hosts import Network, network, why_not  # noqa: E402

KINDS = ("raise", "segfault", "hang", "kill -9", "cut link", "full disk")
STATUS = {"raise": "error", "segfault": "crashed", "hang": "timeout", "full disk": "error"}
HOSTS, RANKS_EACH, LIMIT_S = 3, 2, 60.0
LAUNCHER = ("launcher=nodes", f"launcher.nodes={HOSTS}", "launcher.rdzv_endpoint=node1")


@dataclass(frozen=True)
class Fault:
    """`victim` picks a process between the rank's worker (0) and its host's command (1)."""

    kind: str
    rank: int
    call: int
    victim: float


class Sweep:
    """The results are on the leader's temporary disk, so that they can run out of room too."""

    def __init__(self, net: Network) -> None:
        self.net, self.commands = net, list[subprocess.Popen[bytes]]()
        self.out = net.hosts[0].temp / "run"
        self._journal = Path(f"/proc/{net.hosts[0].pid}/root{self.out}/results.jsonl")
        self._mark = f"{os.getpid()}-{time.time()}"

    def start(self) -> None:
        first = ["suite=suite.json", f"out={self.out}"]
        words = ["resume", str(self.out)] if self.commands else first
        environ, self.commands = os.environ | {"PYTHONPATH": str(ROOT), "SWEEP": self._mark}, []
        for host in self.net.hosts:
            command = [*host.enter, sys.executable, "-m", "orchestrator", *words, *LAUNCHER]
            with (host.files / "output").open("w") as log:
                self.commands.append(subprocess.Popen(command, env=environ, stdout=log, stderr=log))

    def ending(self) -> bool:
        return any(command.poll() is not None for command in self.commands)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] if process.environ().get("SWEEP") == self._mark else []
        return found

    def records(self) -> list[dict[str, Any]]:
        lines = self._journal.read_text().split("\n")[:-1] if self._journal.exists() else []
        return list(map(json.loads, lines))

    def output(self, host: int) -> str:
        return (self.net.hosts[host].files / "output").read_text()


def wait_for(condition: Callable[[], object], limit_s: float = 300.0) -> bool:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


def inject(sweep: Sweep, seed: int, fault: Fault) -> tuple[str, bool, float | None]:
    """What was reported, whether that is right, and if the run ended, when its last process did."""
    number = fault.rank // RANKS_EACH
    host, command = sweep.net.hosts[number], sweep.commands[number]
    expected, loses_host = f"Rank {fault.rank} on {host.name} ", fault.kind == "cut link"

    def own_record() -> dict[str, Any] | None:
        return next((own for own in sweep.records() if own["case"]["seed"] == seed), None)

    with ExitStack() as undo:
        began = time.monotonic()
        if fault.kind == "kill -9":
            worker = psutil.Process(int((host.files / f"{seed}.pid").readlink().name))
            chain = [worker, *worker.parents()]
            chain = chain[: [own.pid for own in chain].index(command.pid) + 1]
            victim = chain[int(fault.victim * len(chain))]
            loses_host = victim is chain[-1]
            # The command starts an agent, and that a torchrun.
            expected = f"torchrun on {host.name} was killed" if victim in chain[-3:] else expected
            victim.kill()
        elif fault.kind == "cut link":
            sweep.net.link(host, up=False)
            undo.callback(sweep.net.link, host, up=True)
        elif fault.kind == "full disk":
            undo.enter_context(host.full_disk())
        (host.files / f"{seed}.go").touch()
        wait_for(lambda: own_record() or sweep.ending() or "No space" in sweep.output(0))
        if fault.kind == "full disk":
            undo.close()
            wait_for(lambda: own_record() or sweep.ending())
        if (record := own_record()) is not None:
            rank = fault.rank if expected.startswith("Rank") else None
            due = STATUS.get(fault.kind, "crashed"), rank
            right = (record["status"], record["failed_rank"]) == due and not loses_host
            return str(record["reason"]), right and record["reason"].startswith(expected), None
        wait_for(lambda: not sweep.processes(), 2 * LIMIT_S)
        ended_s = time.monotonic() - began
    said = [sweep.output(other).splitlines()[-1] for other in range(HOSTS) if other != number]
    # The leader's name is in every follower's last line, so the cause must have it as well.
    named = f"on {host.name} " if number else "The leading node, node1, has"
    right = (loses_host or fault.kind == "full disk") and all(named in line for line in said)
    return said[0], right, ended_s


def run(sweep: Sweep, faults: list[Fault]) -> bool:
    right, ends, seen = Counter[str](), dict[str, list[float]](), list[dict[str, Any]]()
    sweep.start()
    for seed, fault in enumerate(faults):
        reached = (sweep.net.hosts[fault.rank // RANKS_EACH].files / f"{seed}.pid").is_symlink
        while not reached():
            if not wait_for(lambda: reached() or sweep.ending()):  # noqa: B023
                sys.exit(f"Case {seed} never started:\n{sweep.output(0)}")
            if sweep.ending():
                if not wait_for(lambda: not sweep.processes(), LIMIT_S) or seed == 0:
                    sys.exit(f"The run broke off before case {seed}:\n{sweep.output(0)}")
                sweep.start()
        report, is_right, ended_s = inject(sweep, seed, fault)
        right[fault.kind] += is_right
        ends.setdefault(fault.kind, []).extend([ended_s] if ended_s else [])
        seen += [record for record in sweep.records() if record not in seen]
        verdict = "right" if is_right else "WRONG"
        print(f"{seed:3} {fault.kind:9} rank {fault.rank} {verdict}: {report[:110]}", flush=True)
    wait_for(lambda: not sweep.processes())
    sweep.start()
    left = not wait_for(lambda: sweep.ending() and not sweep.processes())
    records = sweep.records()
    counts = Counter(record["case"]["seed"] for record in records)
    lost = len(faults) - len(counts) + sum(record not in records for record in seen)
    doubled, injected = len(records) - len(counts), Counter(fault.kind for fault in faults)
    print(f"\n{'fault':10} injected  named rightly  ended the run  last process gone after")
    for kind, times in sorted(ends.items()):
        slowest = f"{max(times):.0f} s" if times else "-"
        print(f"{kind:10} {injected[kind]:8} {right[kind]:14} {len(times):14}  {slowest}")
    print(f"{len(records)} records for {len(faults)} cases: {lost} lost, {doubled} doubled.")
    late = left or any(own > LIMIT_S for times in ends.values() for own in times)
    return not (lost or doubled or late) and right == injected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if reason := why_not():
        sys.exit(reason)
    draw = random.Random(options.seed)
    kinds = [KINDS[at % len(KINDS)] for at in range(options.faults)]
    draw.shuffle(kinds)
    # The first call counts FLOPs. The others are the first step, the warm-up and timed steps.
    faults = [
        Fault(k, draw.randrange(HOSTS * RANKS_EACH), draw.randint(2, 6), draw.random())
        for k in kinds
    ]
    settings = {"model": "file", "model.path": "faulty_model.py", "device": "cpu", "warmup": 1}
    settings |= {"steps": 4, "world_size": HOSTS * RANKS_EACH}
    points = [
        {"seed": seed, "strategy": draw.choice(["ddp", "fsdp"])}
        | ({"timeout_s": 15} if fault.kind == "hang" else {})
        for seed, fault in enumerate(faults)
    ]
    with tempfile.TemporaryDirectory() as folder, network(Path(folder), HOSTS) as net:
        for host in net.hosts:
            shutil.copy(Path(__file__).with_name("faulty_model.py"), host.files)
            (host.files / "faults.json").write_text(json.dumps(list(map(asdict, faults))))
            suite = {"settings": settings, "include": points}
            (host.files / "suite.json").write_text(json.dumps(suite))
        sweep = Sweep(net)
        try:
            return int(not run(sweep, faults))
        finally:
            for process in sweep.processes():
                process.kill()


if __name__ == "__main__":
    sys.exit(main())
