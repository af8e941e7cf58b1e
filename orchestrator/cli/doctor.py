"""`doctor`: what this machine has, and what it can therefore run."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator

from ..benchmarks.registry import kind_for
from ..config.sources import options
from ..display.tables import labelled
from ..display.text import plural, size
from ..errors import RequestError
from ..launch import torchrun
from ..launch.placement import Allocation
from ..launch.pool import SiteNeeds
from ..launch.supervisor import Listener
from ..plan.request import read_config, read_request
from ..results.case import Case
from ..results.machine import Machine, peak_tflops
from ..runner.execute import execute
from ..workloads.ops.packages import PACKAGES
from .command import Command, emit

TRIAL = ("model=gpt2-tiny", "strategy=ddp", "batch_size=1", "seq_len=8", "warmup=1", "steps=1")


def examine(words: list[str], flags: argparse.Namespace) -> int:
    if words:
        raise RequestError(f"doctor does not take '{words[0]}'.")
    try:
        with torchrun.started(SiteNeeds()) as site:
            machine = site.allocation.machine
    except RequestError as error:
        emit(labelled([("cannot run", str(error))]))
        return 1
    emit(labelled([*_hardware(machine), ("", ""), *_abilities(machine), ("", "")]))
    with tempfile.TemporaryDirectory() as out:
        request = read_request([*TRIAL, "timeout_s=120", f"out={out}"])
        record = execute(request, Listener()).records[0]
    ranks = plural(record.case.world_size, "rank")
    job = f"gpt2-tiny under ddp, {ranks}, {record.environment['topology'].get('backend')}"
    emit(labelled([("trial run", f"{job}: {record.reason or 'ok'}")]))
    return int(record.status != "ok")


def _hardware(machine: Machine) -> Iterator[tuple[str, str]]:
    versions = {**machine.versions, "driver": machine.driver}
    yield "software", ", ".join(f"{name} {own}" for name, own in versions.items() if own)
    yield "cpu", f"{machine.cpu}, {plural(machine.cores, 'core')}, {size(machine.memory_bytes)}"
    for index, gpu in enumerate(machine.gpus):
        peak = peak_tflops(gpu.name, "bfloat16", tf32=False)
        known = f"{peak:g} TFLOP/s in bf16" if peak else "unknown peak: MFU needs peak_tflops="
        yield f"gpu {index}", f"{gpu.name}, {size(gpu.memory_bytes)}, {known}"
    if not machine.gpus:
        yield "gpu", f"none: {machine.why_no_gpu}"
        if others := machine.accelerators:
            yield "other", f"{len(others)} x {others[0]}: use device=accelerator"
    yield "slurm", shutil.which("sbatch") or "no sbatch on PATH"


def _abilities(machine: Machine) -> Iterator[tuple[str, str]]:
    """The planner's own verdict on each option, so that the two cannot disagree."""

    def planned(*overrides: str) -> Case:
        config = read_config(overrides)
        return kind_for(config).plan(config, Allocation.of(machine))[1].case

    case, refusals = planned("model=gpt2", "strategy=fsdp"), []
    ranks = f"{plural(case.world_size, 'rank')} on {case.device}"
    yield "defaults", f"{ranks}, {case.precision}, gpt2 at batch {case.batch_size} x {case.seq_len}"
    for group in ("strategy", "executor", "precision"):
        usable = []
        for name in (name for name in options(group, []) if name != "file"):
            try:
                planned("model=gpt2-tiny", f"{group}={name}")
                usable.append(name)
            except RequestError as error:
                refusals.append(str(error))
        yield group, ", ".join(usable)
    if absent := [own.distribution for name, own in PACKAGES.items() if not machine.versions[name]]:
        yield "optional", f"for more operator variants: pip install {' '.join(absent)}"
    yield from (("cannot run", text) for text in dict.fromkeys(refusals))


DOCTOR = Command(
    examine,
    """\
Show what this machine can run, and try a tiny DDP job on it.

Usage: python -m orchestrator doctor

Exit status: 0 if that job runs, and 1 if not.""",
    refuses=("json",),
)
