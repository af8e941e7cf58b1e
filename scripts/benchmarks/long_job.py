"""Shows that `orchestrator.track` holds its memory over a long job, and what it costs per step.

    python scripts/benchmarks/long_job.py [--steps 1000000]

The job is one tiny layer on the CPU. Exit status 1 means that memory grew after the first tenth.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import orchestrator

MOST_GROWTH_MIB = 32


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    tenth = parser.parse_args().steps // 10
    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def train() -> tuple[float, float]:
        """The microseconds per step, and the resident MiB afterwards."""
        began = time.perf_counter()
        for _ in range(tenth):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        step_us = (time.perf_counter() - began) * 1e6 / tenth
        return step_us, psutil.Process().memory_info().rss / 2**20

    alone_us, alone_mib = train()
    with tempfile.TemporaryDirectory() as out:
        with orchestrator.track(out):
            step_us, mib = zip(*(train() for _ in range(10)), strict=True)
        saved = Path(out, "results.jsonl").read_text()
    kept = len(json.loads(saved)["ranks"][0]["step_ms"])
    print(
        f"alone:   {alone_us:.0f} us per step, {alone_mib:.0f} MiB resident\n"
        f"tracked: {sum(step_us) / 10:.0f} us per step, and after each {tenth:,} steps "
        f"{', '.join(f'{own:.0f}' for own in mib)} MiB\n"
        f"the record has {kept:,} steps in {len(saved) / 2**20:.1f} MiB"
    )
    return int(max(mib) - mib[0] > MOST_GROWTH_MIB)


if __name__ == "__main__":
    sys.exit(main())
