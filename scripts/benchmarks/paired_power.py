"""Whether `paired` finds a known slowdown of a training step, and none where there is none.

    python scripts/benchmarks/paired_power.py --device cuda|cpu [--trials N] [--budget-s S]

On a GPU the slower side has 34 layers for 33, with a tiny vocabulary: 3% more work. A CPU's time
does not follow the work so closely, so there it spins for 20% of each step. Exit status 1 means a
wrong or a missing verdict.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The words for both sides, the key that slows one, its two values, and by how much.
TRIALS = {
    "cuda": ("model=gpt2 model.vocab_size=256 batch_size=16", "model.layers", (33, 34), 0.03),
    "cpu": (
        "model=file model.path=scripts/benchmarks/slowed_model.py",
        "env.SLOWDOWN",
        (0, 0.2),
        0.2,
    ),
}


def trial(device: str, slowed: bool, budget_s: float) -> str:
    shared, key, values, share = TRIALS[device]
    words = [*shared.split(), "warmup=5", "steps=30", f"device={device}", f"budget_s={budget_s}"]
    words += [f"base.{key}={values[0]}", f"new.{key}={values[slowed]}", "format=json"]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "orchestrator", "paired", *words, f"out={folder}/out"]
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    (case,) = json.loads(done.stdout)["cases"]
    found = case["time"]
    interval = "{:.3f} to {:.3f}".format(*found["interval"]) if found["interval"] else "none"
    print(
        f"| {share * slowed:.0%} | {found['verdict']} | {found['ratio']:.3f} | {interval} | "
        f"{found['launches'][0]} | {time.monotonic() - began:.0f} |",
        flush=True,
    )
    return found["verdict"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(TRIALS), required=True)
    parser.add_argument("--trials", type=int, default=1)
    parser.add_argument("--budget-s", type=float, default=600)
    options, met = parser.parse_args(), True
    print("| Slowdown | Verdict | Ratio | 95% interval | Rounds | s |\n|---|---|---|---|---|---|")
    for _ in range(options.trials):
        met &= trial(options.device, True, options.budget_s) == "slower"
        met &= trial(options.device, False, options.budget_s) in ("same", "can't tell")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
