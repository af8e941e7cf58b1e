"""Compares executor=triton under FSDP with torch.compile and other peers, on one GPU.

    python scripts/benchmarks/sharded_training.py FOLDER [--tables checks fp8 bf16 gpt2 qwen3]
        [--executors triton compile by-block] [--replicates 3]

Each table is one run of the product in FOLDER, and a run that is there already is resumed. Llama 3
8B is emulated as 1 of 8 ranks, without communication. An emulation has no check against eager, so
`checks` runs a cut-down Llama on two ranks, and an executor that is incorrect there is not timed.
The baseline is the faster way to compile, and it is held against the faster of executor=triton with
and without executor.coalesce.
Exit status 1 means that a target was missed, or was not measured.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import orchestrator

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from scripts.benchmarks.kernel_targets import GIB, Report, Settings, Target, figure, lines, shown

EXECUTORS: dict[str, Settings] = {
    "compile": {"executor": "compile"},
    "by-block": {"executor": "compile", "executor.scope": "block"},
    "triton": {"executor": "triton"},
    "coalesced": {"executor": "triton", "executor.coalesce": True},
    "liger": {"executor": "liger"},
    "thunder": {"executor": "thunderfx"},
}
EXECUTORS |= {
    f"thunder-{name}": {"executor": "thunderfx", "executor.executors": [name, "sdpa"]}
    for name in ("cudnn", "nvfuser", "apex", "transformer_engine")
}
BASELINES, OURS = ("compile", "by-block"), ("triton", "coalesced")
GATHERED = {"strategy.param_dtype": "bfloat16", "strategy.reduce_dtype": "float32"}
LLAMA = {"model": "llama3-8b", "emulate": True, "world_size": 8, "grad_clip": 1}
LLAMA |= {"batch_size": 1, "seq_len": 8192, "warmup": 2, "steps": 5}
CUT_DOWN = {"model": "llama3-8b", "model.layers": 2, "model.vocab_size": 8192, "world_size": 2}
CUT_DOWN |= {"strategy": "fsdp", "grad_clip": 1, "batch_size": 1, "seq_len": 512}
CUT_DOWN |= {"model.width": 1024, "model.heads": 8, "model.kv_heads": 2, "model.mlp_width": 3584}
PRECISIONS = {"bf16": {"precision": "bf16-fsdp"}, "fp8": GATHERED | {"precision": "fp8"}}
HF = {"model": "hf", "batch_size": 2, "seq_len": 4096, "warmup": 4, "steps": 15}
QWEN3 = {
    "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 28,
    "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "head_dim": 128,
    "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True,
}  # fmt: skip


class Race(NamedTuple):
    settings: Settings
    # Of triton's speed over the baseline's.
    target: float
    as_lean: bool = False


RACES = {
    "fp8": Race(LLAMA | PRECISIONS["fp8"], 1.15, as_lean=True),
    "bf16": Race(LLAMA | PRECISIONS["bf16"], 1.05, as_lean=True),
    "fp8-accumulating": Race(LLAMA | PRECISIONS["fp8"] | {"grad_accum": 16, "steps": 3}, 1.0),
    "gpt2": Race({"model": "gpt2", "world_size": 1, "batch_size": 32, "seq_len": 1024}, 1.0),
    "qwen3": Race(HF | {"world_size": 1}, 1.15),
    "qwen3-of-8": Race(HF | {"world_size": 8, "emulate": True}, 1.0),
}
# The loss is the mean over the last steps of 200.
TRAININGS = {
    "bf16": {"executor": "eager", "precision": "bf16-mixed"},
    "torchao": {"executor": "eager", "precision": "fp8"},
    "triton": {"executor": "triton", "precision": "fp8"},
}
STEPS, LAST_STEPS, SEEDS = 200, 20, 3


def each_way(settings: Settings, executors: Sequence[str]) -> list[Settings]:
    """The peers are neither checked nor timed in FP8."""
    return [
        settings | EXECUTORS[own]
        for own in executors
        if settings.get("precision") != "fp8" or own in BASELINES + OURS
    ]


def race_cases(name: str, executors: Sequence[str], folder: Path) -> list[Settings]:
    settings = RACES[name].settings | {"strategy": "fsdp"}
    if settings["model"] == "hf":
        (config := folder / "qwen3-1.7b.json").write_text(json.dumps(QWEN3))
        settings["model.id"] = str(config)
    return each_way(settings, executors)


def launches_of(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    def way(options: Settings, prefix: str = "") -> tuple[Any, ...]:
        scope, coalesce, thunders = (
            options.get(prefix + key) for key in ("scope", "coalesce", "executors")
        )
        return scope == "block", bool(coalesce), list(thunders or ())

    own = EXECUTORS[name]
    alike = frame["executor_args"].map(lambda options: way(options) == way(own, "executor."))
    return frame[(frame["executor"] == own["executor"]) & alike]


def race_report(name: str, frame: pd.DataFrame) -> Report:
    race, runs = RACES[name], {own: launches_of(frame, own) for own in EXECUTORS}
    emulated = bool(race.settings.get("emulate"))
    column = "compute_ms" if emulated else "step_ms_mean"
    ms = {n: figure(own, column) for n, own in runs.items()}
    peak = {n: figure(own, "peak_allocated_bytes") / GIB for n, own in runs.items()}
    base, ours = (
        min((own for own in ways if not math.isnan(ms[own])), key=ms.__getitem__, default=ways[0])
        for ways in (BASELINES, OURS)
    )
    tokens = math.prod(race.settings.get(key, 1) for key in ("batch_size", "seq_len", "grad_accum"))
    rows = [
        {
            "Executor": executor,
            "EMULATED compute, ms" if emulated else "Step, ms": shown(ms[executor], ",.1f")
            or ", ".join(sorted(set(own["status"]) - {"ok"})),
            "Launches": ", ".join(shown(each, ",.1f") for each in own[column].astype("float64")),
            "Tokens/s": shown(tokens / ms[executor] * 1e3, ",.0f"),
            f"Over {base}": shown(ms[base] / ms[executor], ".3f"),
            "Peak GiB": shown(peak[executor], ".1f"),
        }
        for executor, own in runs.items()
        if len(own)
    ]
    targets = [Target(f"{name}, {ours} over {base}", ms[base] / ms[ours], least=race.target)]
    if race.as_lean:
        targets.append(Target(f"{name}, memory over {base}", peak[ours] / peak[base], most=1))
    return rows, targets


def check_cases(executors: Sequence[str]) -> list[Settings]:
    short = CUT_DOWN | {"warmup": 1, "steps": 2}
    return [case for own in PRECISIONS.values() for case in each_way(short | own, executors)]


def check_report(frame: pd.DataFrame) -> Report:
    runs = {name: own for name in EXECUTORS if len(own := launches_of(frame, name))}
    rows = [
        {"Executor": name}
        | {
            precision: ", ".join(own["status"][own["precision"] == settings["precision"]])
            for precision, settings in PRECISIONS.items()
        }
        for name, own in runs.items()
    ]
    passed = pd.Series([ok for name in OURS for ok in launches_of(frame, name)["status"] == "ok"])
    return rows, [Target("the share of triton's checks that pass", passed.mean(), least=1)]


def incorrect(frame: pd.DataFrame) -> set[str]:
    return {name for name in EXECUTORS if "incorrect" in set(launches_of(frame, name)["status"])}


def loss_cases() -> list[Settings]:
    file = Path(__file__).with_name("patterned_llama.py")
    model = {"model": "file", "model.path": f"{file}:make"}
    common = {"world_size": 1, "strategy": "fsdp", "batch_size": 8, "seq_len": 256, "lr": 1e-3}
    # Only the first step and the warm-up keep their losses.
    common |= {"grad_clip": 1, "warmup": STEPS - 1, "steps": 1, "check": False}
    return [model | common | own | {"seed": n} for own in TRAININGS.values() for n in range(SEEDS)]


def loss_report(frame: pd.DataFrame) -> Report:
    def losses(settings: Settings) -> Any:
        own = frame[(frame[list(settings)] == pd.Series(settings)).all(axis=1)].sort_values("seed")
        curves = [ranks[0]["warmup_losses"] if ranks else None for ranks in own["ranks"]]
        return np.array([np.mean((own or [math.nan])[-LAST_STEPS:]) for own in curves])

    found = {name: losses(settings) for name, settings in TRAININGS.items()}
    gaps = {name: float(np.abs(own - found["bf16"]).mean()) for name, own in found.items()}
    rows = [
        {
            "Training": name,
            "Loss of each seed": ", ".join(shown(loss, ".4f") for loss in own),
            "Mean gap to bf16": shown(gaps[name], ".4f"),
        }
        for name, own in found.items()
    ]
    beyond = (gaps["triton"] - gaps["torchao"]) / np.ptp(found["bf16"])
    return rows, [Target("FP8's gap beyond torchao's, over the seeds' spread", beyond, most=1)]


def measured(out: Path, cases: list[Settings], replicates: int) -> pd.DataFrame:
    if (out / "request.json").exists():
        return orchestrator.resume(out)
    suite, settings = out.with_suffix(".json"), {"device": "cuda", "replicates": replicates}
    suite.write_text(json.dumps({"settings": settings, "include": cases}))
    return orchestrator.run([f"suite='{suite}'", f"out='{out}'"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    tables = ["checks", *RACES, "losses"]
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--executors", nargs="+", choices=list(EXECUTORS), default=list(EXECUTORS))
    parser.add_argument("--replicates", type=int, default=3)
    options, verdicts = parser.parse_args(), set()
    (folder := options.folder.absolute()).mkdir(parents=True, exist_ok=True)
    executors = options.executors
    for name in options.tables:
        if name == "checks":
            report = check_report(frame := measured(folder / name, check_cases(executors), 1))
            executors = [own for own in executors if own not in incorrect(frame)]
        elif name == "losses":
            report = loss_report(frame := measured(folder / name, loss_cases(), 1))
        else:
            cases = race_cases(name, executors, folder)
            report = race_report(name, frame := measured(folder / name, cases, options.replicates))
        print(*lines(frame, report), "", sep="\n", flush=True)
        verdicts |= {target.verdict for target in report[1]}
    return int(verdicts != {"met"})


if __name__ == "__main__":
    sys.exit(main())
