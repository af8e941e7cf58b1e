"""Whether `paired` finds a known slowdown of a training step, and none where there is none.

    python scripts/paired_power.py --device cuda|cpu [--trials N] [--budget-s S]

The slower side has one layer more: 34 for 33 on a GPU, and 6 for 5 on the CPU. The vocabulary is
tiny, so that is 3% and 20% more work. Exit status 1 means a wrong or a missing verdict.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = ("model=gpt2", "model.vocab_size=256")
SIZES = {
    "cuda": (33, ("batch_size=16", "seq_len=1024", "warmup=5", "steps=20")),
    "cpu": (5, ("model.width=192", "batch_size=4", "seq_len=128", "warmup=3", "steps=30")),
}


def trial(device: str, more_layers: int, budget_s: float) -> str:
    layers, sizes = SIZES[device]
    words = [*MODEL, *sizes, f"device={device}", f"budget_s={budget_s}", "format=json"]
    words += [f"base.model.layers={layers}", f"new.model.layers={layers + more_layers}"]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "orchestrator", "paired", *words, f"out={folder}/out"]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    (case,) = json.loads(done.stdout)["cases"]
    found = case["time"]
    interval = "{:.3f} to {:.3f}".format(*found["interval"]) if found["interval"] else "none"
    print(
        f"| {more_layers / layers:.0%} | {found['verdict']} | {found['ratio']:.3f} | {interval} | "
        f"{found['launches'][0]} | {time.monotonic() - began:.0f} |",
        flush=True,
    )
    return found["verdict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), required=True)
    parser.add_argument("--trials", type=int, default=1)
    parser.add_argument("--budget-s", type=float, default=600)
    options, met = parser.parse_args(), True
    print("| More work | Verdict | Ratio | 95% interval | Rounds | s |\n|---|---|---|---|---|---|")
    for _ in range(options.trials):
        met &= trial(options.device, 1, options.budget_s) == "slower"
        met &= trial(options.device, 0, options.budget_s) in ("same", "can't tell")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
