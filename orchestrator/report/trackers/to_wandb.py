"""Offline runs of Weights & Biases, which `wandb sync` uploads."""

import os
import shlex
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...errors import RequestError
from ...results.files import read_json, write_json
from ...settings.env import exported
from .runs import PAGE, TrackerExport, TrackerRun

# In a run's folder once the run is whole, with its version and the id of the report's run.
MARK = "orchestrator.json"
# The machine that exports is not the one that measured, so nothing of it goes into a run.
_SETTINGS: dict[str, Any] = {
    "mode": "offline", "silent": True, "console": "off", "symlink": False, "save_code": False,
    "disable_git": True, "x_disable_meta": True, "x_disable_stats": True,
    "x_disable_machine_info": True, "x_save_requirements": False, "sagemaker_disable": True,
}  # fmt: skip


def write(export: TrackerExport, target: str) -> int:
    """Returns how many launches were new, or had changed."""
    root = Path(target).absolute()
    root.mkdir(parents=True, exist_ok=True)
    marks = {_id_in(own): _mark_in(own) for own in root.glob("wandb/offline-run-*")}
    reports = {key: own["report"] for key, own in marks.items() if own}
    if earlier := export.earlier_overview(reports):
        export = replace(export, overview=replace(export.overview, key=earlier))
    # The shell's variables may name another run, a sweep, or a service that is online.
    inherited = {name for name in os.environ if name.startswith("WANDB_")} - {"WANDB_ENTITY"}
    variables: dict[str, str | None] = dict.fromkeys(inherited)
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    # The client would keep a run's artifacts below the home directory until they are uploaded.
    variables |= {f"WANDB_{name}": str(root) for name in ("DIR", "DATA_DIR", "CACHE_DIR")}
    # It would also add the config-defaults.yaml of the working directory to every run.
    with exported(variables), TemporaryDirectory() as empty, chdir(empty):
        import wandb

        try:
            written = sum(_write_run(wandb, export, run, root) for run in export.launches)
            _write_run(wandb, export, export.overview, root)
        except wandb.Error as error:
            raise RequestError(f"Cannot export to {target}: {error}") from None
        finally:
            wandb.teardown()
    return written


def how_to_open(target: str) -> str:
    return f"wandb sync {shlex.quote(str(Path(target, 'wandb')))}/offline-run-*"


def _id_in(folder: Path) -> str:
    return folder.name.rpartition("-")[2]


def _mark_in(folder: Path) -> dict[str, str] | None:
    return read_json(folder / MARK, dict[str, str])


def _write_run(wandb: Any, export: TrackerExport, run: TrackerRun, root: Path) -> bool:
    mark = {"version": run.version, "project": export.project, "report": export.overview.key}
    for folder in root.glob(f"wandb/offline-run-*-{run.key}"):
        if _mark_in(folder) == mark:
            return False
        shutil.rmtree(folder)
    overview = run is export.overview
    with wandb.init(
        dir=root,
        project=export.project,
        id=run.key,
        name=run.name,
        group=run.group,
        job_type="report" if overview else run.tags["kind"],
        tags=[*run.marks, *([] if overview else [run.tags["status"]])],
        config=run.typed_parameters,
        settings=wandb.Settings(**_SETTINGS),
    ) as own:
        # W&B would show a series' last value as if it summed the series up.
        for name in run.series:
            own.define_metric(name, summary="none")
        for step, values in enumerate(run.steps()):
            own.log(values, step=step)
        own.summary.update({**run.tags, **run.metrics})
        if overview:
            artifact = wandb.Artifact(f"report-{run.key}", type="report")
            with artifact.new_file(PAGE, "wb") as file:
                file.write(export.page)
            own.log_artifact(artifact)
        folder = Path(own.dir).parent
        own.finish(exit_code=int(run.failed))
    write_json(folder / MARK, mark)
    return True
