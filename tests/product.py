"""Runs the product as a user does."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "tests" / "models"
PROBES = ("+model=file", f"model.path={MODELS / 'probes.py'}:make", "batch_size=2", "seq_len=4")
TINY = ("+model=gpt2-tiny", "model.vocab_size=256", "batch_size=2", "seq_len=16")
# With these, torch fills a large new tensor several times as fast.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


def torchrun_on(device, ranks, folder):
    """The command that a script's path and arguments follow."""
    module = "tests.parallel.forking_torchrun" if device == "cpu" else "torch.distributed.run"
    return [
        sys.executable, "-m", module, f"--nproc-per-node={ranks}", "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}",
        "--local-addr=127.0.0.1",
    ]  # fmt: skip


def without_interpreter():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def refuse_constant(name):
    raise AssertionError(f"{name} is not strict JSON")


def records_in(folder):
    """Whatever a run has written must also open for the commands that work on results."""
    from orchestrator.benchmarks.registry import cases_of
    from orchestrator.results import journal

    lines = (folder / "results.jsonl").read_text().splitlines()
    assert all(case.settings and case.summary for case in cases_of(journal.read(folder)))
    return [json.loads(line, parse_constant=refuse_constant) for line in lines]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def record(self):
        (record,) = self.records
        return record

    @property
    def records(self):
        assert (self.out / "results.jsonl").exists(), self.stdout + self.stderr
        return records_in(self.out)

    @property
    def by_seed(self):
        found = {record["case"]["seed"]: record for record in self.records}
        assert len(found) == len(self.records)
        return found

    @property
    def summary(self):
        assert self.status == 0, self.stdout + self.stderr
        return self.record["summary"]


class Product:
    def __init__(self, folder):
        self.folder, self.runs, self.variables = folder, 0, {}
        # Inherited by all that the test starts, however it detaches itself.
        self.tag = uuid.uuid4().hex

    def environ(self, probe=None, **extra):
        path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "PROBE": json.dumps(probe or {}), "TEST_TAG": self.tag}
        return without_interpreter() | self.variables | own | extra

    def start(
        self, *words, device="cpu", probe=None, launcher=(), out=None, wrapper=(), **variables
    ):
        self.runs += 1
        out = out or self.folder / f"run{self.runs}"
        settings = [f"out={out}", *([f"device={device}"] if device else []), *words]
        if words[:1] == ("resume",):
            settings = ["resume", str(out), *words[1:]]
        elif words[:1] == ("paired",):
            settings.insert(0, settings.pop(settings.index("paired")))
        process = subprocess.Popen(
            [*wrapper, sys.executable, *launcher, "-m", "orchestrator", *settings],
            cwd=self.folder,
            env=self.environ(probe, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell starts background jobs, such as this suite may be, with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        process.out = out
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=400)
        return Finished(process.returncode, stdout, stderr, process.out)

    def run(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def resume(self, out, *words, **options):
        return self.run("resume", *words, out=out, **options)

    def processes(self):
        """The living processes that this test started."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_TAG") == self.tag:
                    found.append(process)
        return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
