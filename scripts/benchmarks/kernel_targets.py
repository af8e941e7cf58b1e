"""Holds the Triton kernels against eager, Inductor and Liger on one GPU, as Markdown tables.

    python scripts/benchmarks/kernel_targets.py [--tables loss memory models]
        [--replicates 3] [--out DIR]

It needs liger-kernel. Each table is one run of the product in a folder of `--out`, and a run that
is there already is resumed. Exit status 1 means that a target was missed, or was not measured.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import orchestrator

Settings = dict[str, Any]
GIB = 2**30
PEERS = ("eager", "compile", "liger")
OPERATORS: Settings = {"dtypes": ["bfloat16"], "phase": "forward_backward", "steps": 30}
LOSS_TOKENS = (4096, 8192, 16384, 32768)
TOKENS = (2048, 16384)
# Llama 3's 1B, 8B and 70B: the width, the MLP's width, the heads and their size.
LLAMAS = ((2048, 8192, 32, 64), (4096, 14336, 32, 128), (8192, 28672, 64, 128))
ROWS = [[tokens, llama[0]] for tokens in TOKENS for llama in LLAMAS]
GATES = [[tokens, llama[1]] for tokens in TOKENS for llama in LLAMAS]
HEADS = [[tokens // 2048, llama[2], 2048, llama[3]] for tokens in TOKENS for llama in LLAMAS]
LOGITS = [[tokens, classes] for tokens in (2048, 8192) for classes in (32000, 128256)]
MODELS = {"gpt2": (32, 1024), "llama3-1b": (4, 2048)}
BASELINE, OURS = "compile", "triton, cudagraphs, tune_matmuls"
# Each is an executor, and the flags that are on.
EXECUTORS = (BASELINE, "compile, cudagraphs, tune_matmuls", "triton", "triton, cudagraphs", OURS)


class Kernel(NamedTuple):
    shapes: list[list[int]]
    large: list[int]
    peers: Sequence[str] = PEERS
    settings: Settings | None = None


KERNELS = {
    "rms_norm": Kernel(ROWS, [16384, 4096]),
    "add_rms_norm": Kernel(ROWS, [16384, 4096]),
    "layer_norm": Kernel(ROWS, [16384, 4096]),
    "add_layer_norm": Kernel(ROWS, [16384, 4096], PEERS[:2]),
    "swiglu": Kernel(GATES, [16384, 14336]),
    "geglu": Kernel(GATES, [16384, 14336]),
    "rope": Kernel(HEADS, [8, 32, 2048, 128], settings={"op.kv_heads": 8}),
    "cross_entropy": Kernel(LOGITS, [8192, 128256]),
    "fp8_quant_token": Kernel(GATES, [16384, 14336], PEERS[:2], {"phase": "forward"}),
    "fp8_quant_block": Kernel(GATES, [16384, 14336], PEERS[:2], {"phase": "forward"}),
}


class Target(NamedTuple):
    """`figure` is NaN if it was not measured, and such a target is not met."""

    name: str
    figure: float
    least: float = -math.inf
    most: float = math.inf

    @property
    def verdict(self) -> str:
        if math.isnan(self.figure):
            return "NOT MEASURED"
        return "met" if self.least <= self.figure <= self.most else "MISSED"


Report = tuple[list[dict[str, str]], list[Target]]


def shown(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)


def figure(launches: pd.DataFrame, column: str) -> float:
    """The mean over a case's launches, if every one passed its check."""
    if launches.empty or (launches["status"] != "ok").any():
        return math.nan
    return float(launches[column].astype("float64").mean(skipna=False))


class Contest:
    """The variants of one operator at one shape."""

    def __init__(self, frame: pd.DataFrame, op: str, shape: Sequence[int]) -> None:
        at_shape = frame["shape"].map(lambda own: own == list(shape))
        self._rows = frame[(frame["workload"] == op) & at_shape]

    def of(self, variant: str) -> pd.DataFrame:
        return self._rows[self._rows["variant"] == variant]

    def ms(self, variant: str) -> float:
        return figure(self.of(variant), "step_ms_median")

    def cell(self, variant: str, scale: float = 1.0) -> str:
        failures = sorted(set(self.of(variant)["status"]) - {"ok"})
        return ", ".join(failures) or shown(scale * self.ms(variant), ",.1f")

    def over_fastest(self, peers: Sequence[str]) -> float:
        """A peer that is wrong or out of memory has lost. Any other must have been timed."""
        racing = [p for p in peers if not {"oom", "incorrect"} & set(self.of(p)["status"])]
        return self.ms("triton") / float(np.min([self.ms(p) for p in racing] or [math.nan]))


def loss_cases() -> Iterator[Settings]:
    shapes = [[tokens, 4096, 128256] for tokens in LOSS_TOKENS]
    variants = [*PEERS, "triton", "triton_fp32"]
    yield OPERATORS | {"op": "linear_cross_entropy", "shapes": shapes, "variants": variants}


def loss_report(frame: pd.DataFrame) -> Report:
    rows, targets = [], []
    for tokens in LOSS_TOKENS:
        contest = Contest(frame, "linear_cross_entropy", [tokens, 4096, 128256])
        for variant in (*PEERS, "triton", "triton_fp32"):
            launches = contest.of(variant)
            checks = [check for check in launches["check"] if isinstance(check, dict)]
            errors = [c.get("errors", {}).get("the gradient of input 1", math.nan) for c in checks]
            rows.append(
                {
                    "Tokens": str(tokens),
                    "Variant": variant,
                    "ms": contest.cell(variant),
                    "Extra GiB": shown(figure(launches, "extra_device_bytes") / GIB, ".2f"),
                    "Error of the weight's gradient": shown(max(errors, default=math.nan), ".1e"),
                    "Held against": ", ".join(sorted({check["against"] for check in checks})),
                }
            )
        extra_gib = figure(contest.of("triton"), "extra_device_bytes") / GIB
        targets += [
            Target(f"{tokens} tokens, over the fastest peer", contest.over_fastest(PEERS), most=1),
            Target(f"{tokens} tokens, extra GiB", extra_gib, most=2.5),
        ]
    return rows, targets


def memory_cases() -> Iterator[Settings]:
    copy = {"op": "torch", "op.function": "clone", "shapes": [[2**29]], "phase": "forward"}
    yield OPERATORS | copy | {"variants": ["eager"]}
    for op, kernel in KERNELS.items():
        own = {"op": op, "shapes": kernel.shapes, "variants": [*kernel.peers, "triton"]}
        yield OPERATORS | own | (kernel.settings or {})


def memory_report(frame: pd.DataFrame) -> Report:
    copy_gb_per_s = figure(frame[~frame["workload"].isin(KERNELS)], "gb_per_s")
    rows, targets = [], []
    for op, kernel in KERNELS.items():
        large = Contest(frame, op, kernel.large)
        share = figure(large.of("triton"), "gb_per_s") / copy_gb_per_s
        ratios = [Contest(frame, op, shape).over_fastest(kernel.peers) for shape in kernel.shapes]
        mean = float(np.exp(np.mean(np.log(ratios))))
        rows.append(
            {"Operator": op, "Shape": " x ".join(map(str, kernel.large))}
            | {f"{name}, us": large.cell(name, 1e3) for name in (*PEERS, "triton")}
            | {
                f"Of a copy's {shown(copy_gb_per_s, ',.0f')} GB/s": shown(share, ".0%"),
                "All shapes, over the fastest peer": shown(mean, ".3f"),
                "At the worst shape": shown(float(np.max(ratios)), ".3f"),
            }
        )
        if op == "rms_norm":
            ratio = large.over_fastest(kernel.peers)
            targets.append(Target(f"{op}, large, over the fastest peer", ratio, most=0.9))
        targets += [
            Target(f"{op}, large, share of a copy's bandwidth", share, least=0.85),
            Target(f"{op}, all shapes, over the fastest peer", mean, most=1.03),
        ]
    return rows, targets


def model_cases() -> Iterator[Settings]:
    # The first step and the warm-up leave 50 losses.
    common = {"precision": "bf16-mixed", "world_size": 1, "warmup": 49, "steps": 50}
    for model, (batch_size, seq_len) in MODELS.items():
        sizes = {"model": model, "batch_size": batch_size, "seq_len": seq_len}
        for executor, *flags in (name.split(", ") for name in EXECUTORS):
            yield common | sizes | {"executor": executor} | {f"executor.{f}": True for f in flags}


def executor_of(launch: pd.Series) -> str:
    flags = filter(launch["executor_args"].get, ("compile", "cudagraphs", "tune_matmuls"))
    return ", ".join([launch["executor"], *flags])


def loss_curves(launches: pd.DataFrame) -> np.ndarray:
    curves = [ranks[0].get("warmup_losses") if ranks else None for ranks in launches["ranks"]]
    return np.array(curves if curves and all(curves) else [[math.nan]], dtype=float)


def model_report(frame: pd.DataFrame) -> Report:
    rows, targets, executors = [], [], frame.apply(executor_of, axis=1)
    for model in MODELS:
        runs = {e: frame[(frame["workload"] == model) & (executors == e)] for e in EXECUTORS}
        base, curve = runs[BASELINE], loss_curves(runs[BASELINE])[0]
        for name, launches in runs.items():
            rate, peak = (figure(launches, c) for c in ("tokens_per_s", "peak_allocated_bytes"))
            gain, curves = rate / figure(base, "tokens_per_s"), loss_curves(launches)
            gap = float(np.abs(curves - curve).max() / curve[0])
            failures = ", ".join(sorted(set(launches["status"]) - {"ok"}))
            rows.append(
                {
                    "Model": model,
                    "Executor": name,
                    "Step, ms": failures or shown(figure(launches, "step_ms_mean"), ".2f"),
                    "Tokens/s": shown(rate, ",.0f"),
                    "Over compile": shown(gain, ".3f"),
                    "Peak GiB": shown(peak / GIB, ".2f"),
                    "First loss": shown(curves[0, 0], ".4f"),
                    "Loss 50": shown(curves[0, -1], ".4f"),
                    "Largest gap to compile's loss": shown(gap, ".2%"),
                }
            )
            if name == OURS:
                memory = peak / figure(base, "peak_allocated_bytes")
                targets += [
                    Target(f"{model}, tokens/s over compile", gain, least=1.1),
                    Target(f"{model}, memory over compile", memory, most=math.nextafter(1, 0)),
                    Target(f"{model}, largest gap in loss over the first loss", gap, most=0.01),
                ]
    return rows, targets


TABLES: dict[str, tuple[Callable[[], Iterator[Settings]], Callable[[pd.DataFrame], Report]]] = {
    "loss": (loss_cases, loss_report),
    "memory": (memory_cases, memory_report),
    "models": (model_cases, model_report),
}


def measured(table: str, out: Path, replicates: int) -> pd.DataFrame:
    if (out / table / "request.json").exists():
        return orchestrator.resume(out / table)
    suite, settings = out / f"{table}.yaml", {"device": "cuda", "replicates": replicates}
    suite.write_text(json.dumps({"settings": settings, "include": list(TABLES[table][0]())}))
    return orchestrator.run([f"suite='{suite}'", f"out='{out / table}'"])


def lines(frame: pd.DataFrame, report: Report) -> Iterator[str]:
    (rows, targets), environment = report, frame["environment"].iloc[0]
    versions = [f"{name} {environment['versions'][name]}" for name in ("torch", "triton", "liger")]
    yield f"{environment['device']}, {', '.join(versions)}; {frame['folder'].iloc[0]}\n"
    yield f"| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|"
    yield from (f"| {' | '.join(row.values())} |" for row in rows)
    yield ""
    for target in targets:
        bound = f"at least {target.least:g}" if target.least > 0 else f"at most {target.most:g}"
        yield f"{target.verdict:13}{shown(target.figure, '.3f'):>7}  {target.name}: {bound}"
    doubts = {*frame["reason"].dropna(), *frame["warnings"].explode().dropna()}
    yield from (f"Note: {text}" for text in sorted(doubts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--replicates", type=int, default=3)
    parser.add_argument("--out", type=Path, help="by default a new temporary folder, which stays")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="kernel_targets_"))
    out.mkdir(parents=True, exist_ok=True)
    verdicts = set()
    for table in options.tables:
        try:
            frame = measured(table, out, options.replicates)
        except orchestrator.RequestError as error:
            sys.exit(str(error))
        report = TABLES[table][1](frame)
        print(*lines(frame, report), "", sep="\n", flush=True)
        verdicts |= {target.verdict for target in report[1]}
    return int(verdicts != {"met"})


if __name__ == "__main__":
    sys.exit(main())
