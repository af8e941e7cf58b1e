"""Writes the job script. Whatever the user gave stays one word, but for the set-up lines."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..display.text import ranges
from ..errors import RequestError
from ..launch.variables import uninstalled_root
from ..plan.request import Request
from ..results import journal
from ..results.folder import LOGS
from ..settings.common import Slurm
from ..settings.secrets import REFERENCE

# Slurm looks at time limits every 30 s, so the signal comes up to that much earlier.
REQUEUE_NOTICE_S = 30


def script(request: Request, path: Path, numbers: Sequence[int], parts: int) -> str:
    """For the jobs `numbers` out of `parts`. Each resumes its part, so a requeue loses nothing."""
    slurm = request.shared.launcher
    assert isinstance(slurm, Slurm)
    if not str(path).isprintable() or "\\" in str(path):
        raise RequestError(f"Slurm cannot log to {path}: a backslash or a control character.")
    lines = ["#!/bin/bash"]
    for name, equals, value in (own.partition("=") for own in options(slurm, path, numbers, parts)):
        lines.append(f"#SBATCH {name}{equals}{equals and _for_sbatch(value)}")
    lines += ["", "set -e", f"cd {shlex.quote(request.home)}"]
    lines += (f"eval {_for_shell(own)}" if REFERENCE.search(own) else own for own in slurm.setup)
    if root := uninstalled_root():
        lines.append(f"export PYTHONPATH={shlex.quote(root)}${{PYTHONPATH:+:$PYTHONPATH}}")
    # One task starts all ranks of a node, and any CPU binding would confine them to its own CPU.
    srun = ["srun", "--kill-on-bad-exit=1", "--export=ALL", "--cpu-bind=none"]
    # Since Slurm 22.05, srun does not inherit this from sbatch.
    srun += [f"--cpus-per-task={slurm.cpus_per_node}"] if slurm.cpus_per_node else []
    python = [*slurm.container, slurm.python or sys.executable, "-P", "-m", "orchestrator"]
    part = "0/1" if parts == 1 else f'"$SLURM_ARRAY_TASK_ID/{parts}"'
    lines += ["", *_requeue_lines(path, parts)] if slurm.requeue else []
    lines += [
        "",
        f"{' '.join(map(_for_shell, [*srun, *slurm.srun_args]))} \\",
        f"    {' '.join(map(_for_shell, python))} \\",
        f"    resume {shlex.quote(str(path))} --part {part} &",
        "# A signal ends the first wait.",
        "wait $! || wait $!",
    ]
    return "\n".join(lines) + "\n"


def _requeue_lines(path: Path, parts: int) -> list[str]:
    file, job = shlex.quote(str(path / journal.FILE_NAME)), "$SLURM_JOB_ID"
    if parts > 1:
        file = f"{shlex.quote(str(path / journal.SHARDS))}/$SLURM_ARRAY_TASK_ID.jsonl"
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    return [
        "# Requeue near the time limit, unless the job has finished no case and so never would.",
        f"records() {{ cat {file} 2>/dev/null | wc -l || true; }}",
        "at_start=$(records)",
        f"trap '(($(records) > at_start)) && scontrol requeue {job} || true' USR1",
    ]


def container_warnings(slurm: Slurm, path: Path) -> Iterator[str]:
    given = [word.partition("=") for word in (*slurm.sbatch_args, *slurm.srun_args)]
    pyxis = any(name in ("--container-image", "--container-name") for name, _, _ in given)
    if (pyxis or slurm.container) and slurm.python is None:
        yield f"The job will run {sys.executable} inside the container. See launcher.python."
    mounts = ",".join(value for name, _, value in given if name == "--container-mounts")
    targets = [mount.split(":")[:2][-1] for mount in mounts.split(",") if mount]
    targets += [str(Path.home()) for name, _, _ in given if name == "--container-mount-home"]
    if pyxis and not any(map(path.is_relative_to, targets)):
        yield f"Pyxis will not mount the results folder. Add --container-mounts={path}:{path}."


def options(slurm: Slurm, path: Path, numbers: Sequence[int], parts: int) -> list[str]:
    """Those of sbatch, each as --NAME or --NAME=VALUE."""
    logs = str(path / LOGS).replace("%", "%%")
    # --exclusive gives a job every CPU of a node, but only the site's default of its memory.
    own_memory = any(word.startswith(("--mem=", "--mem-per")) for word in slurm.sbatch_args)
    own_memory |= any(name.startswith("SBATCH_MEM_PER_") for name in os.environ)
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
        "--mem": slurm.mem or ("0" if slurm.exclusive and not own_memory else None),
        "--signal": f"B:USR1@{REQUEUE_NOTICE_S}" if slurm.requeue else None,
        "--array": f"{ranges(numbers)}%{slurm.concurrency}" if parts > 1 else None,
        "--output": f"{logs}/slurm-{'%A_%a' if parts > 1 else '%j'}.out",
        "--open-mode": "append",
    }
    words = [f"{name}={value}" for name, value in valued.items() if value is not None]
    return [*words, "--requeue", *(["--exclusive"] if slurm.exclusive else []), *slurm.sbatch_args]


def _for_shell(text: str) -> str:
    """One word, in which the job's shell fills in the secrets, or ends for lack of one."""
    pieces = enumerate(REFERENCE.split(text))
    return "".join(f'"${{{own}?}}"' if at % 2 else shlex.quote(own) for at, own in pieces)


def _for_sbatch(value: str) -> str:
    """sbatch is no shell: it knows quotes, backslashes and comments, and expands nothing."""
    if re.fullmatch(r"[\w%+,./:=@-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
