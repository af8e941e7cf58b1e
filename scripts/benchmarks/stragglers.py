"""Counts how often a slow rank of four on the CPU is named, and how often a healthy one is.

    python scripts/benchmarks/stragglers.py [--trials 20] [--layouts tp pp]

A step sleeps for a known time, and the slow rank for 15% of that more. Exit status 1 means that
more than one trial in 20 went wrong, with a slow rank or without one.
"""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import orchestrator

RANKS, SLOWER, STEP_MS = 4, 0.15, 300
LAYOUTS = {
    "tp": "strategy=tp",
    "pp": "strategy=pp model.layers=4 grad_accum=4",
    "ep": "strategy=mesh strategy.expert=4 model.mlp=moe model.experts=4 model.routing=balanced",
    "fsdp1": "strategy=fsdp1",
    "hsdp": "strategy=hsdp",
    "fsdp_tp": "strategy=fsdp_tp",
}
MODEL = (
    "model=llama-tiny", "model.layers=1", "model.kv_heads=4", "model.vocab_size=64", "seq_len=32",
    "batch_size=1", "device=cpu", f"world_size={RANKS}", "warmup=1", "steps=3",
)  # fmt: skip


def trials(layout: str, count: int, out: Path) -> Iterator[tuple[int | None, int | None]]:
    """The slow rank and the one that was named, in `count` trials with one and as many without."""
    # In a step, and on one rank.
    slots, forwards = (4 + RANKS - 1, 4) if layout == "pp" else (1, 1)
    sleeps = f"env.SLEEPS_MS={STEP_MS / slots} {STEP_MS / slots + SLOWER * STEP_MS / forwards}"
    path = filter(None, [str(Path(__file__).with_name("slow_rank")), os.getenv("PYTHONPATH")])
    words = [*MODEL, *LAYOUTS[layout].split(), sleeps, f"seed=range({2 * count})", f"out={out}"]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        frame = orchestrator.run(["-m", *words])
    assert set(frame["status"]) == {"ok"}, list(frame["reason"])
    for seed, named in zip(frame["seed"], frame["straggler_rank"], strict=True):
        slow = random.Random(seed).randrange(RANKS) if seed % 2 else None
        yield slow, None if pd.isna(named) else named


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    options, fewest = parser.parse_args(), []
    print("| Layout | Slow rank named | None named without one |\n|---|---|---|")
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            found = list(trials(layout, options.trials, Path(folder)))
        right = [slow is None for slow, named in found if slow == named]
        fewest.append(min(counts := (right.count(False), right.count(True))))
        cells = " | ".join(f"{count} of {options.trials}" for count in counts)
        print(f"| `{layout}` | {cells} |", flush=True)
    return int(min(fewest) < 0.95 * options.trials)


if __name__ == "__main__":
    sys.exit(main())
