"""Times whole commands on the CPU, beside the import of torch that any such script pays for.

    python scripts/benchmarks/startup.py [--repeats 3]

Exit status 1 means that a target was missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAIN = ["-m", "orchestrator", "+model=gpt2", "+strategy=fsdp", "device=cpu"]
# Label, arguments of Python, expected exit status, target in seconds.
COMMANDS = (
    ("import torch (baseline)", ["-c", "import torch"], 0, None),
    ("refusing a misspelt key", [*MAIN, "stpes=1"], 2, 2.0),
    ("the main job, 2 CPU ranks", MAIN, 0, 120.0),
)


def seconds(arguments: list[str], status: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, *arguments, f"out={out}"]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        elapsed = time.perf_counter() - began
    if done.returncode != status:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats, missed = parser.parse_args().repeats, False
    for label, arguments, status, target in COMMANDS:
        times = [seconds(arguments, status) for _ in range(repeats)]
        late = target is not None and max(times) > target
        verdict = "" if target is None else f", target {target:g} s {'MISSED' if late else 'met'}"
        print(
            f"{label}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s{verdict}"
        )
        missed |= late
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
