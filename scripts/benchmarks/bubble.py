"""Holds the measured bubble of CPU pipelines, whose blocks only sleep, against its formula.

    python scripts/benchmarks/bubble.py

Exit status 1 means that 1F1B or the interleaved schedule is off by more than 10% of its formula.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import orchestrator

# Ranks and micro-batches. Every rank has two blocks.
SIZES, PASS_MS, TOLERANCE = ((2, 4), (4, 4), (4, 8)), 50, 0.1
# By how much each schedule divides the time in which 1F1B fills and drains.
SCHEDULES = {"1f1b": 1, "interleaved_1f1b": 2, "zero_bubble": 6}
MODEL = (
    "model=llama-tiny", "model.vocab_size=64", "batch_size=1", "seq_len=4", "device=cpu",
    "strategy=pp", "phase=forward_backward", "warmup=1",
)  # fmt: skip


class Row(NamedTuple):
    schedule: str
    ranks: int
    micro_batches: int
    step_ms: float
    measured: float

    @property
    def formula(self) -> float:
        idle = (self.ranks - 1) / SCHEDULES[self.schedule]
        return idle / (self.micro_batches + idle)


def measure(
    sizes: Sequence[tuple[int, int]], folder: Path, pass_ms: float, steps: int
) -> Iterator[Row]:
    hooks = str(Path(__file__).with_name("sleeping_blocks"))
    path = os.pathsep.join(filter(None, [hooks, os.getenv("PYTHONPATH")]))
    for ranks, count in sizes:
        words = [f"world_size={ranks}", f"model.layers={2 * ranks}", f"grad_accum={count}"]
        words += [f"steps={steps}", f"env.PASS_MS={pass_ms}", f"out={folder}/{ranks}x{count}"]
        with patch.dict(os.environ, PYTHONPATH=path):
            frame = orchestrator.run(
                ["-m", *MODEL, *words, f"strategy.schedule={','.join(SCHEDULES)}"]
            )
        assert set(frame["status"]) == {"ok"}, list(frame["reason"])
        for row in frame.to_dict("records"):
            schedule, step_ms = row["strategy_args"]["schedule"], row["step_ms_mean"]
            yield Row(schedule, ranks, count, step_ms, row["bubble_share"])


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure(SIZES, Path(folder), PASS_MS, steps=3))
    print("| Schedule | Ranks | Micro-batches | Step, ms | Formula | Measured |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        print(
            f"| `{row.schedule}` | {row.ranks} | {row.micro_batches} | {row.step_ms:,.0f} | "
            f"{row.formula:.1%} | {row.measured:.1%} |"
        )
    held = (row for row in rows if row.schedule != "zero_bubble")
    return int(any(abs(row.measured / row.formula - 1) > TOLERANCE for row in held))


if __name__ == "__main__":
    sys.exit(main())
