"""Emulates large layouts on one GPU: how much of a step is the host's, and how long it all takes.

    python scripts/benchmarks/layouts.py [--baseline CHECKOUT] [--cases eager best qwen3]

`--baseline` also runs the eager tensor-parallel case from another checkout. Exit status 1 means
that a target was missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TENSOR = "model=llama3-8b strategy=fsdp_tp strategy.tensor=4 world_size=64 seq_len=4096"
EXPERTS = "strategy=mesh strategy.expert=8 model.routing=balanced precision=bf16-fsdp seq_len=4096"
BY_BLOCK = "executor=compile executor.scope=block"
CASES = {
    "eager": TENSOR,
    "compile": f"{TENSOR} {BY_BLOCK}",
    "cudagraphs": f"{TENSOR} executor=cudagraphs",
    "best": f"{TENSOR} {BY_BLOCK} executor.cudagraphs=true",
    "qwen3": f"model=qwen3-30b-a3b {EXPERTS} world_size=8 checkpointing=full",
    "mixtral": f"model=mixtral-8x7b {EXPERTS} world_size=64 checkpointing=full",
}
BUSY_TARGET, EAGER_TARGET, COMMAND_TARGET_S = 1 / 1.25, 0.5, 90


def emulate(name: str, checkout: Path) -> dict[str, Any]:
    path = os.pathsep.join(filter(None, [str(checkout), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as out:
        words = [*CASES[name].split(), "batch_size=1", "emulate=true", "device=cuda", f"out={out}"]
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "orchestrator", *words],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
        record = json.loads(Path(out, "results.jsonl").read_text())
    found = record["summary"] | {"command_s": time.perf_counter() - began}
    busy, warned = found.get("gpu_busy_share"), "measures the host" in done.stdout
    print(
        f"| {name} | {checkout.name} | {record['environment']['device']} | "
        f"{found['compute_ms']:,.1f} | {f'{busy:.0%}' if busy else '-'} | {warned} | "
        f"{found['peak_allocated_bytes'] / 2**30:.1f} | {found['command_s']:.0f} |",
        flush=True,
    )
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    print("| Case | Checkout | GPU | Compute, ms | GPU busy | Warned | Peak, GiB | Command, s |")
    print("|---|---|---|---|---|---|---|---|")
    found = {name: emulate(name, ROOT) for name in options.cases}
    met = [found[n]["command_s"] < COMMAND_TARGET_S for n in found.keys() & {"qwen3", "mixtral"}]
    if "best" in found:
        met.append((found["best"]["gpu_busy_share"] or 0) >= BUSY_TARGET)
    if options.baseline and "eager" in found:
        before = emulate("eager", options.baseline.resolve())
        met.append(found["eager"]["compute_ms"] <= EAGER_TARGET * before["compute_ms"])
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
