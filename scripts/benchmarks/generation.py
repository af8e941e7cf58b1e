"""Compares the product's decoding of llama3-8b with a bare loop's and with a copy, on one GPU.

    python scripts/benchmarks/generation.py [--modes compile cudagraphs] [--pairs 3]

Both sides replay a CUDA graph for each token, in bf16 at batch 1. `compile` compiles each block
first. Every run is a fresh process, and the sides alternate in going first. Exit status 1 means
that a target was missed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from scripts.benchmarks.overhead import ROOT, output_of

MODES = {
    "compile": ["executor=compile", "executor.scope=block", "executor.cudagraphs=true"],
    "cudagraphs": ["executor=cudagraphs"],
}
SIZES = {"seq_len": 128, "new_tokens": 128, "warmup": 1, "steps": 3}
TIME_TARGET, BANDWIDTH_TARGET = 0.02, 0.65


def product(mode: str) -> dict[str, Any]:
    settings = ["model=llama3-8b", "phase=generate", "device=cuda", "precision=bf16", "check=false"]
    settings += [*MODES[mode], *(f"{key}={value}" for key, value in SIZES.items())]
    with tempfile.TemporaryDirectory() as out:
        output_of("-m", "orchestrator", *settings, "batch_size=1", f"out={out}")
        record = json.loads(Path(out, "results.jsonl").read_text())
    return record["summary"] | record["environment"]


def bare(mode: str) -> dict[str, Any]:
    script = ROOT / "scripts/benchmarks/bare_generation.py"
    return json.loads(output_of(script, mode, *SIZES.values()).splitlines()[-1])


def compare(mode: str, count: int) -> tuple[float, float]:
    """How much slower the product is, and its share of a copy's bandwidth."""
    slower, shares = [], []
    for number in range(count):
        runs = {side: side(mode) for side in ((bare, product) if number % 2 else (product, bare))}
        ours, theirs = runs[product], runs[bare]
        slower.append(ours["tpot_ms"] / theirs["tpot_ms"] - 1)
        shares.append(ours["decode_gb_per_s"] / theirs["copy_gb_per_s"])
        print(
            f"  {mode} pair {number + 1}: product {ours['tpot_ms']:.3f} ms a token at "
            f"{ours['decode_gb_per_s']:,.0f} GB/s, first token {ours['ttft_ms']:.1f} ms; bare "
            f"{theirs['tpot_ms']:.3f} ms for {theirs['weight_bytes'] / 1e9:.2f} GB of weights; "
            f"copy {theirs['copy_gb_per_s']:,.0f} GB/s",
            flush=True,
        )
    medians = statistics.median(slower), statistics.median(shares)
    print(
        f"{mode} on {ours['device']}, torch {ours['versions']['torch']}: {medians[0]:+.2%} against "
        f"the bare loop, {medians[1]:.1%} of a copy's bandwidth (medians of {count} pairs)",
        flush=True,
    )
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    slower, shares = zip(*(compare(mode, options.pairs) for mode in options.modes), strict=True)
    return int(max(map(abs, slower)) > TIME_TARGET or max(shares) < BANDWIDTH_TARGET)


if __name__ == "__main__":
    sys.exit(main())
