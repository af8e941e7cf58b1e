"""A multirun against the same points as separate commands.

    python scripts/benchmarks/multirun.py speed       24 points of gpt2-tiny: at least 5x as fast
    python scripts/benchmarks/multirun.py agreement   on a GPU: time and peak memory within 2%

Exit status 1 means a missed target.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SPEED = ("model=gpt2-tiny", "batch_size=1,2", "seq_len=16,32,64", "checkpointing=none,full")
LAST_AXIS = {"single": "optimizer=adamw,sgd", "parallel": "strategy=ddp,fsdp"}
AGREEMENT = ("model=gpt2", "batch_size=32", "steps=40", "executor.scope=block")
SPEED_UP, DIFFERENCE = 5.0, 0.02
FIGURES = ("step_ms_mean", "peak_allocated_bytes", "peak_reserved_bytes")

Record = dict[str, Any]


def run(*words: str) -> tuple[float, list[Record]]:
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        command = [sys.executable, "-m", "orchestrator", *words, f"out={out}"]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        return seconds, list(map(json.loads, Path(out, "results.jsonl").read_text().splitlines()))


def speed(grid: str) -> bool:
    together_s, records = run("-m", *SPEED, LAST_AXIS[grid])
    apart_s = sum(run(*record["arguments"])[0] for record in records)
    print(
        f"{records[0]['environment']['device']}, {len(records)} points: {together_s:.0f} s in one "
        f"multirun and {apart_s:.0f} s apart, {apart_s / together_s:.1f} times as long"
    )
    steps_s = sum(
        summary["first_step_s"] + (case["warmup"] + case["steps"]) * summary["step_ms_mean"] / 1e3
        for case, summary in ((record["case"], record["summary"]) for record in records)
    )
    print(f"The steps themselves take about {steps_s:.0f} s of the multirun.")
    return apart_s / together_s >= SPEED_UP


def agreement(rounds: int) -> bool:
    """Each case that is compared has run in workers that other cases used before it."""
    axes = ("strategy=single,ddp,fsdp", "executor=eager,compile")
    inside: dict[str, list[Record]] = {}
    alone: dict[str, list[Record]] = {}
    for _ in range(rounds):
        records = run("-m", *AGREEMENT, *axes)[1]
        for record in (r for r in records if r["case"]["strategy"] != "single"):
            assert record["reused_workers"]
            inside.setdefault(record["id"], []).append(record)
            alone.setdefault(record["id"], []).extend(run(*record["arguments"])[1])
    print(f"{records[0]['environment']['device']}: in the sweep / alone, medians of {rounds}")
    worst = 0.0
    for case_id, swept in inside.items():
        cells = [f"{swept[0]['case']['strategy']:4} {swept[0]['case']['executor']:7}"]
        for name in FIGURES:
            scale, unit = (1, "ms") if name.endswith("mean") else (2**30, "GiB")
            ours, theirs = (
                statistics.median(record["summary"][name] for record in side) / scale
                for side in (swept, alone[case_id])
            )
            cells.append(f"{ours:6.2f} / {theirs:6.2f} {unit} ({ours / theirs - 1:+.2%})")
            worst = max(worst, abs(ours / theirs - 1))
        print("  ".join(cells))
    return worst <= DIFFERENCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=["speed", "agreement"])
    parser.add_argument("--grid", choices=list(LAST_AXIS), default="single")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    met = speed(options.grid) if options.target == "speed" else agreement(options.rounds)
    print("met" if met else "MISSED")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
