"""Writes the job script. Whatever the user gave stays one word, but for the set-up lines."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..display.text import ranges
from ..errors import RequestError
from ..launch.variables import uninstalled_root
from ..plan.request import Request
from ..results.folder import LOGS
from ..settings.common import Slurm


def script(request: Request, path: Path, numbers: Sequence[int], parts: int) -> str:
    """For the jobs `numbers` out of `parts`. Each resumes its part, so a requeue loses nothing."""
    slurm = request.shared.launcher
    assert isinstance(slurm, Slurm)
    if not str(path).isprintable() or "\\" in str(path):
        raise RequestError(f"Slurm cannot log to {path}: a backslash or a control character.")
    lines = ["#!/bin/bash"]
    for name, value in _options(slurm, path, numbers, parts):
        lines.append(f"#SBATCH {name}" + ("" if value is None else f"={_for_sbatch(str(value))}"))
    lines += ["", "set -e", f"cd {shlex.quote(request.home)}", *slurm.setup]
    if root := uninstalled_root():
        lines.append(f"export PYTHONPATH={shlex.quote(root)}${{PYTHONPATH:+:$PYTHONPATH}}")
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
    # Since Slurm 22.05, srun does not inherit this from sbatch.
    srun += [f"--cpus-per-task={slurm.cpus_per_node}"] if slurm.cpus_per_node else []
    python = [*slurm.container, slurm.python or sys.executable, "-P", "-m", "orchestrator"]
    part = "0/1" if parts == 1 else f'"$SLURM_ARRAY_TASK_ID/{parts}"'
    lines += [
        "",
        f"exec {shlex.join([*srun, *slurm.srun_args])} \\",
        f"    {shlex.join(python)} \\",
        f"    resume {shlex.quote(str(path))} --part {part}",
    ]
    return "\n".join(lines) + "\n"


def _options(
    slurm: Slurm, path: Path, numbers: Sequence[int], parts: int
) -> Iterator[tuple[str, object]]:
    logs = str(path / LOGS).replace("%", "%%")
    valued = {
        "--job-name": slurm.job_name,
        "--partition": slurm.partition,
        "--account": slurm.account,
        "--qos": slurm.qos,
        "--constraint": slurm.constraint,
        "--time": slurm.time,
        "--nodes": slurm.nodes,
        "--ntasks-per-node": 1,
        "--gpus-per-node": slurm.gpus_per_node,
        "--cpus-per-task": slurm.cpus_per_node,
        "--mem": slurm.mem,
        "--array": f"{ranges(numbers)}%{slurm.concurrency}" if parts > 1 else None,
        "--output": f"{logs}/slurm-{'%A_%a' if parts > 1 else '%j'}.out",
        "--open-mode": "append",
    }
    yield from ((name, value) for name, value in valued.items() if value is not None)
    for word in ("--requeue", *(["--exclusive"] if slurm.exclusive else []), *slurm.sbatch_args):
        name, equals, value = word.partition("=")
        yield name, value if equals else None


def _for_sbatch(value: str) -> str:
    """sbatch is no shell: it knows quotes, backslashes and comments, and expands nothing."""
    if re.fullmatch(r"[\w%+,./:=@-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
