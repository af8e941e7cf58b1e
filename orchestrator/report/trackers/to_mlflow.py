"""An MLflow experiment, in which the launches are children of the run that has the report."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...errors import RequestError
from ...settings.env import exported
from ...settings.secrets import HIDDEN, without_secrets
from .runs import PAGE, TrackerExport, TrackerRun, is_uri

DATABASE, ARTIFACTS = "mlflow.db", "artifacts"
KEY, VERSION, PARENT = "orchestrator.key", "orchestrator.version", "mlflow.parentRunId"
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A run is marked as whole only once all its values have arrived.
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
}
# MLflow's limits for a name, and for a parameter's value.
_MAX_NAME, _MAX_VALUE = 250, 6000


def write(export: TrackerExport, target: str) -> int:
    """Returns how many launches were new, or had changed."""
    # The client starts its telemetry when it is imported.
    with exported(_QUIET):
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            uri = _uri(target)
            if not is_uri(target):
                Path(target).mkdir(parents=True, exist_ok=True)
            return _write(MlflowClient(uri), export, target)
        except (MlflowException, SQLAlchemyError, ImportError) as error:
            cause = f"Cannot export to {target}: {str(error).splitlines()[0]}"
            raise RequestError(without_secrets(cause, lambda *_: HIDDEN)) from None


def how_to_open(target: str) -> str:
    return "" if is_uri(target) else f"mlflow ui --backend-store-uri={shlex.quote(_uri(target))}"


def _uri(target: str) -> str:
    if is_uri(target):
        return target
    if odd := re.search("[%?]", str(path := Path(target).absolute())):
        raise RequestError(f"MLflow cannot keep a database in {path}, which has a {odd[0]}.")
    return f"sqlite:///{path / DATABASE}"


def _write(client: Any, export: TrackerExport, target: str) -> int:
    if (found := client.get_experiment_by_name(export.project)) is not None:
        experiment = found.experiment_id
    else:
        artifacts = None if is_uri(target) else Path(target, ARTIFACTS).absolute().as_uri()
        experiment = client.create_experiment(export.project, artifacts)
    overview, written = export.overview, 0
    there = {own.data.tags[KEY]: own for own in _exported_runs(client, experiment)}
    ids = {own.info.run_id for own in there.values()}
    parents = {
        k: own.data.tags[PARENT] for k, own in there.items() if own.data.tags.get(PARENT) in ids
    }
    # The first export may have been interrupted before it had written a launch.
    bare = there[overview.key].info.run_id if overview.key in there else None
    parent = export.earlier_overview(parents) or bare or _create(client, experiment, overview, {})
    for run in export.launches:
        if (old := there.get(run.key)) is not None:
            if old.data.tags.get(VERSION) == run.version:
                continue
            # Parameters cannot be changed, and metrics only added to.
            client.delete_run(old.info.run_id)
        _fill(client, _create(client, experiment, run, {PARENT: parent}), run)
        written += 1
    with TemporaryDirectory() as scratch:
        Path(scratch, PAGE).write_bytes(export.page)
        client.log_artifact(parent, str(Path(scratch, PAGE)))
    _fill(client, parent, overview)
    return written


def _exported_runs(client: Any, experiment: str) -> Iterator[Any]:
    condition, token = f"tags.`{KEY}` LIKE '%'", None
    while True:
        yield from (page := client.search_runs([experiment], condition, page_token=token))
        if not (token := page.token):
            return


def _create(client: Any, experiment: str, run: TrackerRun, tags: Mapping[str, str]) -> str:
    began, name = round(run.started_s * 1e3), _cut(run.name, _MAX_NAME)
    return client.create_run(experiment, began, {KEY: run.key, **tags}, name).info.run_id


def _fill(client: Any, run_id: str, run: TrackerRun) -> None:
    from mlflow.entities import Metric, Param, RunTag

    began = round(run.started_s * 1e3)
    values = itertools.chain([(0, run.metrics)], enumerate(run.steps()))
    client.log_batch(
        run_id,
        [Metric(_name(n), float(v), began, step) for step, own in values for n, v in own.items()],
        [Param(_name(name), _cut(own, _MAX_VALUE)) for name, own in run.parameters.items()],
        [RunTag(_name(name), _cut(own, _MAX_VALUE)) for name, own in run.tags.items()],
    )
    status = "FAILED" if run.failed else "KILLED" if run.skipped else "FINISHED"
    # A record has no end time, and the time of the export would make up a duration.
    client.set_terminated(run_id, status, began)
    client.set_tag(run_id, VERSION, run.version)


def _name(name: str) -> str:
    return _cut(re.sub(r"[^/\w.: -]", "_", name), _MAX_NAME)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 43]}...{text[-40:]}"
