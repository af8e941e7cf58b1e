"""Lets a Slurm job that was requeued find the folder in which it had started."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..launch.context import restart_count
from ..plan import saved
from ..plan.request import Request
from ..results import folder
from ..results.files import read_json, write_json


def mark(path: Path) -> None:
    """Notes which job a folder is of, so that the job finds it again after a requeue."""
    if job := os.getenv("SLURM_JOB_ID"):
        write_json(path / folder.OWN_JOB, {"job": job, "restarts": restart_count(os.environ)})


def before_requeue(request: Request) -> Path | None:
    """The folder in which this very job has started on this very request."""
    job, restarts, out = os.getenv("SLURM_JOB_ID"), restart_count(os.environ), request.shared.out
    if job is None or not restarts:
        return None
    for path in sorted(folder.DEFAULT_PARENT.glob("*")) if out is None else [Path(out)]:
        with suppress(OSError, ValueError, msgspec.ValidationError):
            own = read_json(path / folder.OWN_JOB, dict[str, Any])
            mine = own is not None and own["job"] == job and own["restarts"] < restarts
            if mine and saved.load_request(path) == request:
                mark(path)
                return path
    return None
