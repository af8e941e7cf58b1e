"""Compares the product's step time and peak memory with those of a bare loop, on one GPU.

    python scripts/benchmarks/overhead.py [--modes eager compile fsdp] [--pairs 5]

Every run is a fresh process. The two sides are interleaved, and alternate in going first, because a
GPU slows down as it warms up. Exit status 1 means that a target was missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MODES = {
    "eager": ["strategy=single"],
    "compile": ["strategy=single", "executor=compile"],
    "fsdp": ["strategy=fsdp"],
}
SIZES = {"batch_size": 32, "seq_len": 1024, "warmup": 10, "steps": 50}
TIME_TARGET, MEMORY_TARGET = 0.01, 0.02


def output_of(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def product(mode: str) -> dict[str, Any]:
    settings = ["model=gpt2", "device=cuda", "world_size=1", "precision=bf16-mixed", *MODES[mode]]
    settings += [f"{key}={value}" for key, value in SIZES.items()]
    with tempfile.TemporaryDirectory() as out:
        output_of("-m", "orchestrator", *settings, f"out={out}")
        record = json.loads(Path(out, "results.jsonl").read_text())
    return record["summary"] | record["environment"]


def bare(mode: str) -> dict[str, Any]:
    lines = output_of(ROOT / "scripts/benchmarks/bare_loop.py", mode, *SIZES.values()).splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def compare(mode: str, count: int) -> bool:
    pairs = []
    for number in range(count):
        runs = {side: side(mode) for side in ((bare, product) if number % 2 else (product, bare))}
        ours, theirs = runs[product], runs[bare]
        pairs.append((ours, theirs))
        times = f"product {ours['step_ms_mean']:.2f} ms, bare {theirs['step_ms_mean']:.2f} ms"
        print(f"  {mode} pair {number + 1}: {times}", flush=True)

    def medians(key: str) -> tuple[float, float, float]:
        return (
            statistics.median(ours[key] for ours, _ in pairs),
            statistics.median(theirs[key] for _, theirs in pairs),
            statistics.median(ours[key] / theirs[key] - 1 for ours, theirs in pairs),
        )

    ms, bare_ms, slower = medians("step_ms_mean")
    peak, bare_peak, larger = medians("peak_allocated_bytes")
    tokens_per_s = statistics.median(ours["tokens_per_s"] for ours, _ in pairs)
    met = abs(slower) <= TIME_TARGET and abs(larger) <= MEMORY_TARGET
    print(
        f"{mode} on {ours['device']}, torch {ours['versions']['torch']}: "
        f"{'met' if met else 'MISSED'}\n"
        f"  step    {ms:.2f} ms against {bare_ms:.2f}, {slower:+.2%} (median of {count} pairs)\n"
        f"  memory  {peak / 2**30:.2f} GiB against {bare_peak / 2**30:.2f}, {larger:+.2%}\n"
        f"  {tokens_per_s:,.0f} tokens/s",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    verdicts = [compare(mode, options.pairs) for mode in options.modes]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
