"""The `environment` of a result: all that is needed to judge whether two runs compare."""

import hashlib
import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import __version__
from ..results.case import Case
from ..results.machine import Machine
from ..results.records import CodeVersion, Environment, Ranks, Result
from ..results.warnings import Notice, warning
from ..settings.env import recorded_variables
from ..workloads.userfiles import locate
from .placement import Member

_OF_A_NODE = ("host", "cpu", "cores", "memory_bytes", "gpus", "driver", "versions")
BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


def own_files(case: Case) -> list[str]:
    """The user's executor and workload, each as FILE.py:FUNCTION."""
    script = case.workload if case.workload_args["family"] == "script" else None
    return list(filter(None, [case.executor_args.get("path"), case.file, script]))


def package_fingerprint(more: Sequence[Path] = ()) -> str:
    """A hash of this package's source, and of `more` files."""
    tree = os.walk(Path(__file__).parents[1], followlinks=True)
    files = sorted(Path(top, own) for top, _, names in tree for own in names if own.endswith(".py"))
    return _hash(b"".join(map(_content, [*files, *more])))


def describe_code(case: Case) -> CodeVersion:
    """The user's commit and a hash of the code."""
    own = [locate(file)[0] for file in own_files(case)]
    home = own[-1].absolute().parent if own else Path.cwd()
    commit = _git(home, "rev-parse", "HEAD")
    changes = _git(home, "status", "--porcelain", "--untracked-files=no") if commit else None
    return {
        "git_commit": commit,
        "git_dirty": None if changes is None else bool(changes),
        "code_fingerprint": package_fingerprint(own),
    }


def describe(
    case: Case,
    machine: Machine,
    ranks: Ranks,
    code: CodeVersion,
    worker_variables: Mapping[str, str] | None,
    nodes: Sequence[Member] = (),
) -> Environment:
    """`machine` is rank 0's node. Where rank 0 did not report its variables, ours stand in."""
    names = {"cuda": [gpu.name for gpu in machine.gpus], "accelerator": list(machine.accelerators)}
    devices = names.get(case.device, [])
    hardware = (machine.cpu, machine.cores, devices)
    described: Environment = {
        "versions": {"orchestrator": __version__, **machine.versions},
        "device": devices[0] if devices else machine.cpu if case.device == "cpu" else "no GPU",
        "driver": machine.driver,
        "host": machine.host,
        "cpu": machine.cpu,
        "cores": machine.cores,
        "memory_bytes": machine.memory_bytes,
        "topology": {
            "backend": "fake" if case.emulation else BACKENDS.get(case.device),
            "nodes": len(nodes) or 1,
            "ranks_per_host": dict(Counter(rank.host for rank in ranks if rank.host)) or None,
            "gpus": [asdict(gpu) for gpu in machine.gpus],
        },
        "variables": dict(worker_variables or recorded_variables(os.environ | (case.env or {}))),
        **code,
        "hardware_fingerprint": _hash(repr(hardware).encode()),
    }
    if len(nodes) > 1:
        described["nodes"] = list(map(_node, nodes))
    return described


def _node(member: Member) -> dict[str, Any]:
    own = asdict(member.machine)
    return {name: own[name] for name in _OF_A_NODE} | {"variables": member.variables}


class EnvironmentChanges:
    """Notices when the later results of a folder come from other code or hardware."""

    def __init__(self, records: Iterable[Result]) -> None:
        self._first: dict[tuple[str, ...], Environment] = {}
        self._nodes: dict[int, int] = {}
        for record in records:
            if record.status != "skipped":
                case = record.case
                self._first.setdefault((case.device, *own_files(case)), record.environment)
                self._nodes.setdefault(case.processes, record.nodes)

    def since_first(self, record: Result) -> list[Notice]:
        case, now, found = record.case, record.environment, {}
        then = self._first.setdefault((case.device, *own_files(case)), now)
        if then["hardware_fingerprint"] != now["hardware_fingerprint"]:
            found["hardware"] = f"The hardware changed from {_hardware(then)} to {_hardware(now)}."
        if (nodes := self._nodes.setdefault(case.processes, record.nodes)) != record.nodes:
            found["nodes"] = f"{case.world_size} ranks are on {record.nodes} nodes, not {nodes}."
        before, after = ({**e["versions"], "driver": e["driver"]} for e in (then, now))
        for name, version in after.items():
            if before.get(name, version) != version:
                found[name] = f"{name} has changed from {before[name]} to {version}."
        if then["code_fingerprint"] != now["code_fingerprint"]:
            whose = "".join(f"{locate(file)[0].name} or of " for file in own_files(case))
            found["code"] = f"The code of {whose}orchestrator has changed."
        elif case.file and then["git_commit"] != now["git_commit"]:
            found["commit"] = "Your code is at another git commit."
        return [
            warning("changed", f"{text} Earlier results of this run may not compare.", what=what)
            for what, text in found.items()
        ]


def _hardware(environment: Environment) -> str:
    gpus = environment["device"] != environment["cpu"] and len(environment["topology"]["gpus"])
    cpu = f"{environment['cores']} cores of {environment['cpu']}"
    return f"{gpus} x {environment['device']} with {cpu}" if gpus else cpu


def _content(file: Path) -> bytes:
    # That the user's file is gone is for its worker to report.
    try:
        return file.read_bytes()
    except OSError:
        return b""


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
