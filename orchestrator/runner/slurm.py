"""A run as a Slurm job: submits it, waits for it, and finds its folder again after a requeue."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from ..errors import RequestError
from ..launch.context import restart_count
from ..plan import saved, schedule
from ..plan.request import Request
from ..results import folder, journal
from ..results.files import read_json, save, to_json, write_json
from ..results.records import Outcome
from ..settings.common import Slurm
from ..settings.secrets import refuse_unset, revealed, variables_in
from . import sbatch
from .run import Run, RunPart

SCRIPT = "job.sbatch"
FIRST_POLL_S, LAST_POLL_S = 1.0, 30.0
# So many answers in a row may fail, as they do while a controller restarts.
PATIENCE = 20
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# These would run the job several times, block sbatch, or hide the job from squeue.
_NOT_FOR_US = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SQUEUE_")


@dataclass(frozen=True)
class SlurmJob:
    id: str
    cluster: str | None = None

    def states(self) -> list[str] | None:
        """Of its jobs that have not ended; None if Slurm does not answer."""
        command = ["squeue", "--noheader", "--array", "--format=%T", f"--jobs={self.id}"]
        try:
            done = _call([*command, *([f"--clusters={self.cluster}"] if self.cluster else [])])
        except (OSError, subprocess.TimeoutExpired):
            return None
        if done.returncode:
            return [] if "Invalid job id" in done.stderr else None
        return [line for line in done.stdout.splitlines() if line and ":" not in line]


def check() -> None:
    if shutil.which("sbatch") is None:
        raise RequestError("launcher=slurm needs sbatch on PATH. dry_run=true shows the script.")


def parts_of(request: Request) -> int:
    """A search is one job, as each trial depends on those before."""
    assert isinstance(request.shared.launcher, Slurm)
    return 1 if request.search else min(len(request.points), request.shared.launcher.jobs)


def refuse_while_queued(path: Path) -> None:
    try:
        job = read_json(path / folder.SUBMITTED, SlurmJob)
    except ValueError:
        return
    if job and job.states():
        raise RequestError(f"Slurm still has job {job.id} of this run. Wait, or: scancel {job.id}")


def submit(run: Run) -> SlurmJob | None:
    """Submits the parts that have work left, if there are any. The caller holds the lock."""
    parts = parts_of(run.request)
    points, records = saved.load_plan(run.path, run.request), run.records()
    if run.finished_by(points, records):
        return None
    check()
    numbers = [
        number
        for number in range(parts)
        if points is None
        or run.request.search
        or schedule.missing(replace(run, part=RunPart(number, parts)).tasks(points), records)
    ]
    slurm, logs, script = run.request.shared.launcher, run.path / folder.LOGS, run.path / SCRIPT
    assert isinstance(slurm, Slurm)
    # The set-up lines may set the variables that the cases need.
    refuse_unset(variables_in(slurm if slurm.setup else run.request))
    by_hand = any(word.startswith(("--gres", "--gpus")) for word in slurm.sbatch_args)
    if run.request.shared.device != "cpu" and not (slurm.gpus_per_node or by_hand):
        run.listener.warn("launcher.gpus_per_node is not set, so the job may get no GPU.")
    for text in sbatch.container_warnings(slurm, run.path):
        run.listener.warn(text)
    save(script, sbatch.script(run.request, run.path, numbers, parts))
    first_time = not logs.exists()
    logs.mkdir(exist_ok=True)
    try:
        # SBATCH_ variables override a script's options, and the command line overrides those.
        options = sbatch.options(slurm, run.path, numbers, parts)
        options += _exporting(options, [n for n in variables_in(run.request) if n in os.environ])
        done = _call(["sbatch", "--parsable", *revealed(options), str(script)])
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"sbatch timed out. See squeue, and `resume {run.shown}`.") from None
    if done.returncode:
        if first_time:
            script.unlink()
            logs.rmdir()
        words = done.stderr.replace("sbatch: error: ", "").split()
        raise RequestError(f"Slurm refused the job: {' '.join(words)}")
    job = SlurmJob(*done.stdout.split()[-1].split(";"))
    save(run.path / folder.SUBMITTED, to_json(job))
    # The job waits for the lock, so it finds all this.
    if first_time:
        run = replace(run, request=saved.with_own_shape_files(run.request, run.path), amended=True)
    run.commit()
    array = f", an array of {len(numbers)}" if parts > 1 else ""
    run.listener.say(f"Submitted job {job.id}{array}, from {Path(run.shown, SCRIPT)}.")
    return job


def _exporting(options: list[str], names: list[str]) -> list[str]:
    """The option that lets the secrets' variables into a job which does not get all variables."""
    given = [own.removeprefix("--export=") for own in options if own.startswith("--export=")]
    listed = (given[-1] if given else os.getenv("SBATCH_EXPORT") or "ALL").split(",")
    if not names or "ALL" in map(str.upper, listed):
        return []
    kept = [own for own in listed if own.upper() not in ("NONE", "NIL")]
    return [f"--export={','.join([*kept, *names])}"]


def follow(run: Run, job: SlurmJob | None) -> Outcome:
    run, slurm = replace(run, retry=()), run.request.shared.launcher
    assert isinstance(slurm, Slurm)
    if job is not None and not slurm.wait:
        return Outcome(folder=run.shown, submitted=job.id)
    if job is not None:
        try:
            _wait(run, job)
        except (KeyboardInterrupt, SystemExit):
            run.listener.say(f"Job {job.id} goes on. To end it: scancel {job.id}")
            raise
    if (outcome := run.finished()) is not None:
        return outcome
    assert job is not None
    return replace(
        run.outcome(saved.load_plan(run.path, run.request) or (), run.records()),
        unfinished=f"Job {job.id} ended before the run did{_last_words(run.path, job)}. Its output "
        f"is in {Path(run.shown, folder.LOGS)}. `resume {run.shown}` runs what is missing.",
    )


def _wait(run: Run, job: SlurmJob) -> None:
    pause_s, silent, tasks = FIRST_POLL_S, 0, None
    while (states := job.states()) != []:
        silent = silent + 1 if states is None else 0
        if silent > PATIENCE:
            raise ConnectionError(f"squeue does not answer. Job {job.id} may still be running.")
        if not tasks and not run.request.search:
            tasks = run.tasks(saved.load_plan(run.path, run.request) or ())
        done = len(tasks) - len(schedule.missing(tasks, journal.gather(run.path))) if tasks else 0
        if states:
            counts = (f"{states.count(state)} {state.lower()}" for state in sorted(set(states)))
            run.listener.show(f"job {job.id} ({', '.join(counts)})", done, len(tasks or ()))
        time.sleep(pause_s)
        pause_s = min(1.1 * pause_s, LAST_POLL_S)


def _last_words(path: Path, job: SlurmJob) -> str:
    for log in sorted((path / folder.LOGS).glob(f"slurm-{job.id}[._]*")):
        lines = log.read_text(errors="replace").splitlines()
        telling = [line for line in lines if not line.startswith("srun:")]
        if (
            errors := [line for line in telling if "error" in line.lower()]
            or (telling or lines)[-1:]
        ):
            return f": {errors[0].strip().rstrip('.')}"
    return ""


def _call(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Without the variables of a job that this process runs in, which a new job would inherit."""
    inherited = ("SLURM_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    environ = {
        name: value
        for name, value in os.environ.items()
        if name in _OF_THE_SITE or not name.startswith((*inherited, *_NOT_FOR_US))
    }
    return subprocess.run(command, env=environ, capture_output=True, errors="replace", timeout=300)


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
