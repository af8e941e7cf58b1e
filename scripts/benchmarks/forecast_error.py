"""Holds forecasts against two real CPU ranks whose collectives are delayed by known amounts.

Usage: python scripts/benchmarks/forecast_error.py
"""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import orchestrator

GB_PER_S, LATENCY_US, SEQ_LEN = 0.05, 5000, 128
MANNERS = {"blocks": ("ddp", "fsdp", "tp", "pp"), "overlaps": ("ddp",)}
MODEL = (
    "model=llama-tiny", "model.width=256", "model.mlp_width=768", "model.layers=4",
    "model.vocab_size=2048", "batch_size=4", "device=cpu", "world_size=2",
    "env.OMP_NUM_THREADS=1", "strategy.bucket_cap_mb=1", "warmup=2",
)  # fmt: skip
FIGURES = (
    "compute_ms", "forecast_communication_ms", "forecast_step_ms_low", "forecast_step_ms_high",
)  # fmt: skip


class Row(NamedTuple):
    strategy: str
    manner: str
    compute_ms: float
    communication_ms: float
    low_ms: float
    high_ms: float
    real_ms: float
    undelayed_ms: float | None
    # What was really injected, in each timed step of each rank.
    delays_ms: list[float]


def compare(
    manners: Mapping[str, Sequence[str]],
    folder: Path,
    steps: int,
    undelayed: bool,
    gb_per_s: float = GB_PER_S,
    seq_len: int = SEQ_LEN,
) -> Iterator[Row]:
    """`manners` has the strategies to run with delays that block, or that overlap.

    On the CPU only DDP's all-reduce can overlap. Every other collective blocks either way.
    """
    strategies = list(dict.fromkeys(name for names in manners.values() for name in names))

    def run(name: str, chosen: Sequence[str], *words: str) -> dict[str, Any]:
        sweep = ("-m", f"strategy={','.join(chosen)}", f"steps={steps}", f"out={folder / name}")
        frame = orchestrator.run([*MODEL, f"seq_len={seq_len}", *sweep, *words])
        assert set(frame["status"]) == {"ok"}, list(frame["reason"])
        return {row["strategy"]: row for row in frame.to_dict("records")}

    network = f"network.intra_gb_per_s={gb_per_s}", f"network.intra_latency_us={LATENCY_US}"
    forecasts = run("emulated", strategies, "emulate=true", *network)
    path = filter(None, [str(Path(__file__).with_name("slow_network")), os.getenv("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(path)}
    plain = run("undelayed", strategies) if undelayed else {}
    for manner, chosen in manners.items():
        slow = f"env.SLOW_NETWORK={gb_per_s} {LATENCY_US} {manner}"
        with patch.dict(os.environ, variables):
            reals = run(manner, chosen, slow)
        for name, real in reals.items():
            compute_ms, communication_ms, low_ms, high_ms = (forecasts[name][k] for k in FIGURES)
            before = plain[name]["step_ms_mean"] if plain else None
            forecast = compute_ms, communication_ms, low_ms, high_ms
            delays_ms = injected_ms(folder / manner, real["id"], steps)
            yield Row(name, manner, *forecast, real["step_ms_mean"], before, delays_ms)


def injected_ms(run: Path, case: str, steps: int) -> list[float]:
    """What the slow network has printed for the last steps of a case, rank after rank."""
    found = []
    for log in sorted(run.glob("logs/rank*.log")):
        own = log.read_text().partition(f"==== case {case}")[2].partition("==== case")[0]
        found += [float(ms) for ms in re.findall(r"delayed by (\S+) ms", own)[-steps:]]
    return found


def main() -> None:
    print("| Strategy | Delays | Forecast ms | Real ms | Added, forecast | Added, real |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for row in compare(MANNERS, Path(folder), steps=20, undelayed=True):
            assert row.undelayed_ms is not None
            added = (row.low_ms - row.compute_ms, row.high_ms - row.compute_ms)
            print(
                f"| `{row.strategy}` | {row.manner} | {row.low_ms:.0f} to {row.high_ms:.0f} | "
                f"{row.real_ms:.0f} | {added[0]:.0f} to {added[1]:.0f} | "
                f"{row.real_ms - row.undelayed_ms:.0f} |"
            )


if __name__ == "__main__":
    main()
