"""Kills the supervisor of a sweep at random moments, and resumes it each time.

    python scripts/benchmarks/kill_resume.py [--kills 20] [--seed 0]

Exit status 1 if a process outlives a kill by 10 s, or a case is not recorded exactly once.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
SUITE = """\
settings: {model: gpt2-tiny, model.vocab_size: 256, replicates: 2}
matrix: {strategy: [ddp, fsdp], seed: [%s]}
"""
SEEDS, START_UP_S, RUNNING_S, SURVIVAL_S = 30, 10.0, 2.0, 10.0


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(supervisor: subprocess.Popen[bytes]) -> float:
    """How long the last of its processes outlived it, or a little over the limit."""
    family = psutil.Process(supervisor.pid).children(recursive=True)
    supervisor.kill()
    began = time.monotonic()
    supervisor.wait()
    while any(map(alive, family)) and time.monotonic() - began <= SURVIVAL_S:
        time.sleep(0.01)
    return time.monotonic() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments, longest_s = random.Random(options.seed), 0.0
    with tempfile.TemporaryDirectory() as folder:
        suite, out = Path(folder, "suite.yaml"), Path(folder, "out")
        suite.write_text(SUITE % ", ".join(map(str, range(SEEDS))))
        journal = out / "results.jsonl"

        def recorded() -> int:
            return journal.read_bytes().count(b"\n") if journal.exists() else 0

        def start() -> subprocess.Popen[bytes]:
            claimed = (out / "request.json").exists()
            words = ["resume", str(out)] if claimed else [f"suite={suite}", f"out={out}"]
            command, quiet = [sys.executable, "-m", "orchestrator", *words], subprocess.DEVNULL
            return subprocess.Popen(command, cwd=ROOT, stdout=quiet, stderr=quiet)

        for number in range(1, options.kills + 1):
            began, before, supervisor = time.monotonic(), recorded(), start()
            # Start-up is most of a short life, so two kills in three wait until cases are running.
            while number % 3 != 1 and recorded() == before and supervisor.poll() is None:
                time.sleep(0.01)
            time.sleep(moments.uniform(0, START_UP_S if number % 3 == 1 else RUNNING_S))
            moment_s = time.monotonic() - began
            if supervisor.poll() is not None:
                sys.exit(f"The run ended with status {supervisor.returncode} before kill {number}.")
            longest_s = max(longest_s, kill(supervisor))
            print(f"kill {number:2} after {moment_s:4.1f} s: {recorded()} records", flush=True)
        status = start().wait()
        records = list(map(json.loads, journal.read_text().splitlines()))
    counts = Counter((r["id"], r["replicate"]) for r in records if r["status"] == "ok")
    once = status == 0 and len(counts) == len(records) == 4 * SEEDS
    print(
        f"{len(records)} records for {4 * SEEDS} launches, {len(counts)} of them distinct and ok. "
        f"The last process outlived a kill by at most {longest_s:.2f} s."
    )
    return int(not once or longest_s > SURVIVAL_S)


if __name__ == "__main__":
    sys.exit(main())
