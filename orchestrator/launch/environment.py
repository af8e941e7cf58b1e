"""The `environment` of a result: all that is needed to judge whether two runs compare."""

import hashlib
import os
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import __version__
from ..records.case import Case
from ..records.machine import Machine
from ..records.result import RankResult
from ..workloads.userfiles import locate
from . import variables


def describe_code(case: Case) -> dict[str, Any]:
    """The user's commit and a hash of the code. Taken at the start, since users go on editing."""
    package = Path(__file__).parents[1]
    files = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    )
    home = Path.cwd()
    if case.workload_args["family"] == "file":
        files.append(locate(case.workload_args["path"])[0])
        home = files[-1].absolute().parent
    commit = _git(home, "rev-parse", "HEAD")
    changes = _git(home, "status", "--porcelain", "--untracked-files=no") if commit else None
    return {
        "git_commit": commit,
        "git_dirty": None if changes is None else bool(changes),
        "code_fingerprint": _hash(b"".join(file.read_bytes() for file in files)),
    }


def describe(
    case: Case,
    machine: Machine,
    ranks: Sequence[RankResult],
    code: Mapping[str, Any],
    worker_variables: Mapping[str, str] | None,
) -> dict[str, Any]:
    """`machine` is rank 0's node. Where rank 0 did not report its variables, ours stand in."""
    cuda = case.device == "cuda"
    hardware = (machine.cpu, machine.cores, [gpu.name for gpu in machine.gpus if cuda])
    return {
        "versions": {"orchestrator": __version__, **machine.versions},
        "device": machine.gpus[0].name if cuda else machine.cpu,
        "driver": machine.driver,
        "host": machine.host,
        "cpu": machine.cpu,
        "cores": machine.cores,
        "memory_bytes": machine.memory_bytes,
        "topology": {
            "backend": "nccl" if cuda else "gloo",
            "ranks_per_host": dict(Counter(rank.host for rank in ranks if rank.host)) or None,
            "gpus": [asdict(gpu) for gpu in machine.gpus],
        },
        "variables": dict(worker_variables or variables.recorded(os.environ)),
        **code,
        "hardware_fingerprint": _hash(repr(hardware).encode()),
    }


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
