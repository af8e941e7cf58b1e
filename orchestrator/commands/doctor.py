"""`doctor`: what this machine has, and what it can therefore run."""

import shutil
import tempfile
from collections.abc import Iterator

from ..analysis.peaks import peak_tflops
from ..analysis.table import labelled
from ..analysis.units import plural, size
from ..errors import RequestError
from ..execute import execute
from ..launch import torchrun
from ..launch.listener import Listener
from ..plan.request import read_config, read_request
from ..plan.resolve import resolve
from ..plan.schema import Config
from ..plan.sources import options
from ..records.machine import Machine
from ..workloads.ops.packages import PACKAGES
from .terminal import display

TRIAL = ("model=gpt2-tiny", "strategy=ddp", "batch_size=1", "seq_len=8", "warmup=1", "steps=1")


def examine() -> int:
    """0 if a real job of tiny size runs here, and 1 if not."""
    try:
        with torchrun.started() as site:
            machine = site.allocation.machine
    except RequestError as error:
        display(labelled([("cannot run", str(error))]))
        return 1
    display(labelled([*_hardware(machine), ("", ""), *_abilities(machine), ("", "")]))
    with tempfile.TemporaryDirectory() as out:
        request = read_request([*TRIAL, "timeout_s=120", f"out={out}"])
        record = execute(request, Listener()).records[0]
    ranks = plural(record["case"]["world_size"], "rank")
    job = f"gpt2-tiny under ddp, {ranks}, {record['environment']['topology']['backend']}"
    display(labelled([("trial run", f"{job}: {record['reason'] or 'ok'}")]))
    return int(record["status"] != "ok")


def _model_config(overrides: list[str]) -> Config:
    config = read_config(overrides)
    assert isinstance(config, Config)
    return config


def _hardware(machine: Machine) -> Iterator[tuple[str, str]]:
    versions = {**machine.versions, "driver": machine.driver}
    yield (
        "software",
        ", ".join(f"{name} {version}" for name, version in versions.items() if version),
    )
    yield "cpu", f"{machine.cpu}, {plural(machine.cores, 'core')}, {size(machine.memory_bytes)}"
    for index, gpu in enumerate(machine.gpus):
        peak = peak_tflops(gpu.name, "bfloat16", tf32=False)
        known = f"{peak:g} TFLOP/s in bf16" if peak else "unknown peak: MFU needs peak_tflops="
        yield f"gpu {index}", f"{gpu.name}, {size(gpu.memory_bytes)}, {known}"
    if not machine.gpus:
        yield "gpu", f"none: {machine.why_no_gpu}"
    if machine.accelerators and not machine.gpus:
        yield (
            "other",
            f"{len(machine.accelerators)} x {machine.accelerators[0]}: use device=accelerator",
        )
    yield "slurm", shutil.which("sbatch") or "no sbatch on PATH"


def _abilities(machine: Machine) -> Iterator[tuple[str, str]]:
    """The planner's own verdict on each option, so that the two cannot disagree."""
    case = resolve(_model_config(["model=gpt2", "strategy=fsdp"]), machine).case
    yield (
        "defaults",
        (
            f"{plural(case.world_size, 'rank')} on {case.device}, {case.precision}, "
            f"gpt2 at batch {case.batch_size} x {case.seq_len}"
        ),
    )
    refusals = []
    for group in ("strategy", "executor", "precision"):
        usable = []
        for name in options(group, []):
            if (group, name) == ("executor", "file"):
                continue
            try:
                resolve(_model_config(["model=gpt2-tiny", f"{group}={name}"]), machine)
                usable.append(name)
            except RequestError as error:
                refusals.append(str(error))
        yield group, ", ".join(usable)
    absent = [
        package.distribution for name, package in PACKAGES.items() if not machine.versions[name]
    ]
    if absent:
        yield "optional", f"for more operator variants: pip install {' '.join(absent)}"
    for text in dict.fromkeys(refusals):
        yield "cannot run", text
