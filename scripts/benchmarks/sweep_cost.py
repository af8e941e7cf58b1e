"""What one small eager operator point costs, with its checks and without start-up.

    python scripts/benchmarks/sweep_cost.py [--device cpu] [--points 500]

A sweep of one point is the baseline that is taken off. Exit status 1 means a missed target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TARGET_MS = {"cuda": 150.0, "cpu": 30.0}


def sweep(points: int, device: str) -> tuple[float, list[dict[str, Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.json")
        shapes.write_text(json.dumps([[16, 8 * (size + 1)] for size in range(points)]))
        settings = ["op=add", "variants=[eager]", f"device={device}", f"shapes_file={shapes}"]
        began = time.perf_counter()
        command = [sys.executable, "-m", "orchestrator", *settings, f"out={folder}/out"]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        lines = Path(folder, "out/results.jsonl").read_text().splitlines()
    return seconds, list(map(json.loads, lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(TARGET_MS), default="cuda")
    parser.add_argument("--points", type=int, default=500)
    options = parser.parse_args()
    whole_s, records = sweep(options.points + 1, options.device)
    start_up_s, _ = sweep(1, options.device)
    point_ms, target = 1e3 * (whole_s - start_up_s) / options.points, TARGET_MS[options.device]
    samples = sum(len(record["ranks"][0]["step_ms"]) for record in records) / len(records)
    print(
        f"{records[0]['environment']['device']}: {point_ms:.1f} ms a point over {options.points} "
        f"points, {samples:.0f} samples each; start-up {start_up_s:.1f} s; target {target:g} ms "
        + ("met" if point_ms <= target else "MISSED")
    )
    return int(point_ms > target)


if __name__ == "__main__":
    sys.exit(main())
