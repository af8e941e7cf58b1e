"""Holds forecasts against two real CPU ranks whose collectives are delayed by known amounts.

    python scripts/benchmarks/forecast_error.py

Most of their compute is sleeps too, since a shared core's speed varies by more than the error.
gloo's own time is what a run without delays takes beyond the forecast for a network without any.
The table has the round with the median error. Exit status 1 means that there a forecast, with
gloo's time added, is off by more than 10%.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import orchestrator
from orchestrator.benchmarks.emulation.again import forecast_again
from orchestrator.results import journal
from orchestrator.results.records import Result
from orchestrator.settings.network import Network

GB_PER_S, LATENCY_US, BLOCK_MS, SEQ_LEN, TOLERANCE = 0.0125, 5000, 20, 64, 0.1
ROUNDS = 3
_DDP: dict[str, object] = {"strategy.bucket_cap_mb": 0.25}
LAYOUTS: Mapping[str, dict[str, object]] = {
    "ddp": _DDP | {"strategy": "ddp"},
    "zero1": _DDP | {"strategy": "zero1"},
    "fsdp": {"strategy": "fsdp"},
    "tp": {"strategy": "tp"},
    "ep": {
        "strategy": "mesh",
        "strategy.expert": 2,
        "model.mlp": "moe",
        "model.routing": "balanced",
    },
    "1f1b": {"strategy": "pp"},
    "interleaved_1f1b": {"strategy": "pp", "strategy.schedule": "interleaved_1f1b"},
}
# On the CPU, only DDP's all-reduces and a pipeline's sends can overlap with compute.
MANNERS = {"blocks": list(LAYOUTS), "overlaps": ["ddp", "zero1"]}
MODEL = (
    "model=llama-tiny", "model.width=128", "model.mlp_width=384", "model.layers=4",
    "model.vocab_size=1024", "batch_size=4", "device=cpu", "world_size=2",
    "env.OMP_NUM_THREADS=1", f"env.BLOCK_MS={BLOCK_MS}", "warmup=2",
)  # fmt: skip


class Row(NamedTuple):
    layout: str
    manner: str
    forecast_ms: float
    communication_ms: float
    real_ms: float
    gloo_ms: float
    # What was really injected, in each timed step of each rank.
    delays_ms: list[float]

    @property
    def error(self) -> float:
        return (self.forecast_ms + self.gloo_ms) / self.real_ms - 1


def compare(
    manners: Mapping[str, Sequence[str]], folder: Path, steps: int, seq_len: int = SEQ_LEN
) -> Iterator[Row]:
    """`manners` has the layouts to run with all-reduces that block, or that overlap."""
    hooks = str(Path(__file__).with_name("slow_network"))
    path = os.pathsep.join(filter(None, [hooks, os.getenv("PYTHONPATH")]))

    def run(name: str, chosen: Sequence[str], *words: str) -> dict[str, Result]:
        points = [LAYOUTS[own] | {"seed": seed} for seed, own in enumerate(chosen)]
        (suite := folder / f"{name}.json").write_text(json.dumps({"include": points}))
        sizes = (f"seq_len={seq_len}", f"steps={steps}", f"out={folder / name}")
        with patch.dict(os.environ, PYTHONPATH=path):
            frame = orchestrator.run([f"suite={suite}", *MODEL, *sizes, *words])
        assert set(frame["status"]) == {"ok"}, list(frame["reason"])
        return {chosen[record.case.seed]: record for record in journal.read(folder / name)}

    layouts = list(dict.fromkeys(name for names in manners.values() for name in names))
    emulated, plain = run("emulated", layouts, "emulate=true"), run("undelayed", layouts)
    for manner, chosen in manners.items():
        reals = run(manner, chosen, f"env.SLOW_NETWORK={GB_PER_S} {LATENCY_US} {manner}")
        links: Any = {"intra_gb_per_s": GB_PER_S, "intra_latency_us": LATENCY_US}
        networks = (
            Network(**links, contention=float(manner == "blocks")),
            Network(intra_gb_per_s=1e9),
        )  # type: ignore[arg-type]
        for name in chosen:
            slow, free = (forecast_again(emulated[name], own).summary for own in networks)
            times = (
                slow.forecast_step_ms,
                slow.forecast_communication_ms,
                reals[name].summary.step_ms_mean,
            )
            gloo_ms = (plain[name].summary.step_ms_mean or 0) - (free.forecast_step_ms or 0)
            delays_ms = injected_ms(folder / manner, reals[name].id, steps)
            yield Row(name, manner, *(ms or 0.0 for ms in times), gloo_ms, delays_ms)  # type: ignore[call-arg, arg-type]


def injected_ms(run: Path, case: str, steps: int) -> list[float]:
    """What the slow network has printed for the last steps of a case, rank after rank."""
    found = []
    for log in sorted(run.glob("logs/rank*.log")):
        own = log.read_text().partition(f"==== case {case}")[2].partition("==== case")[0]
        found += [float(ms) for ms in re.findall(r"delayed by (\S+) ms", own)[-steps:]]
    return found


def main() -> int:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(list(compare(MANNERS, Path(folder), steps=8)))
    print("| Layout | All-reduce | Sending | Forecast | gloo's own | Measured | Error | Range |")
    print("|---|---|---|---|---|---|---|---|")
    rows = []
    for alike in zip(*rounds, strict=True):
        low, *_, high = ordered = sorted(alike, key=lambda own: own.error)
        rows.append(row := ordered[ROUNDS // 2])
        times = (row.communication_ms, row.forecast_ms, row.gloo_ms, row.real_ms)
        errors = f"{low.error:+.0%} to {high.error:+.0%}"
        cells = " | ".join(f"{ms:,.0f}" for ms in times)
        print(f"| `{row.layout}` | {row.manner} | {cells} | {row.error:+.1%} | {errors} |")
    return int(any(abs(row.error) > TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
