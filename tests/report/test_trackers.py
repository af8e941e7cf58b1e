"""Exports to trackers, read back through each one's own client."""

import json
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest

from ..stored import CPU_RUN, HOSTILE, command, failing, launches, lines_of, save

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """For the clients that these tests read with."""
    for name, value in (QUIET | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@dataclass
class Seen:
    name: str
    parameters: dict
    metrics: dict
    series: dict
    status: str


def split(values):
    """Into the metrics, which have one value, and the series."""
    series = {name: own for name, own in values.items() if "steps/" in name}
    return {name: own[0] for name, own in values.items() if name not in series}, series


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    logs, runs = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload(), []
    for name, tags in logs.Runs().items():
        (content,) = logs.GetAccumulator(name).PluginTagToContent("hparams").values()
        hparams = parse_session_start_info_plugin_data(content).hparams
        given = {key: getattr(own, own.WhichOneof("kind")) for key, own in hparams.items()}
        values = {tag: [own.value for own in logs.Scalars(name, tag)] for tag in tags["scalars"]}
        runs.append(Seen(Path(name).name, given, *split(values), given["status"]))
    return runs, [page.read_text() for page in Path(folder).glob("*/report.html")]


def read_mlflow(folder, project="orchestrator"):
    from mlflow import MlflowClient

    client, runs, pages = MlflowClient(f"sqlite:///{Path(folder).absolute()}/mlflow.db"), [], []
    for run in client.search_runs([client.get_experiment_by_name(project).experiment_id]):
        key, data = run.info.run_id, run.data
        if "mlflow.parentRunId" not in data.tags:
            pages.append(Path(client.download_artifacts(key, "report.html")).read_text())
            continue
        metrics, series = split({name: [own] for name, own in data.metrics.items()})
        for name in series:
            history = sorted(client.get_metric_history(key, name), key=lambda own: own.step)
            series[name] = [own.value for own in history]
        assert (run.info.status == "FINISHED") == (data.tags["status"] == "ok")
        runs.append(Seen(run.info.run_name, data.params, metrics, series, data.tags["status"]))
    return runs, pages


def read_wandb(folder, project="orchestrator"):
    runs, pages = [], []
    for log in Path(folder).glob("wandb/offline-run-*/*.wandb"):
        words = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", log]
        lines = subprocess.run(words, capture_output=True, check=True).stdout.splitlines()
        of = {}
        for line in map(json.loads, lines):
            of.setdefault(line["type"], []).append(line[line["type"]])
        run = of["run"][0]
        assert run["project"] == project and not {"stats", "environment", "files"} & of.keys()
        if "artifact" in of:
            (file,) = of["artifact"][0]["manifest"]["contents"]
            assert file["path"] == "report.html"
            pages.append(Path(file["local_path"]).read_text())
            continue
        summary = {k: v for own in of["summary"] for k, v in own["update"].items() if k[0] != "_"}
        series = {}
        for name, value in (item for own in of.get("history", ()) for item in own["item"].items()):
            series.setdefault(name, []).append(value)
        assert bool(of["exit"][0].get("exit_code")) == (summary["status"] not in ("ok", "skipped"))
        metrics = {name: own for name, own in summary.items() if not isinstance(own, str)}
        parameters = run["config"]["update"]
        runs.append(
            Seen(run["display_name"], parameters, metrics, split(series)[1], summary["status"])
        )
    return runs, pages


READERS = {"tensorboard": read_tensorboard, "mlflow": read_mlflow, "wandb": read_wandb}


def with_seed(runs, seed):
    (run,) = (own for own in runs if float(own.parameters["seed"]) == seed)
    return run


def seeded(record, seed, **changes):
    case = record["case"] | {"seed": seed}
    return record | {"id": f"case{seed}", "case": case} | changes


@pytest.mark.parametrize("tracker", READERS)
def test_figures_come_back_with_their_labels_and_no_run_is_doubled(tmp_path, capsys, tracker):
    def export(source):
        said = command(capsys, "export", source, "out", f"format={tracker}")
        assert said.status == 0, said.err
        return said.out, *READERS[tracker]("out")

    def stored(value):
        return numpy.float32(value).tolist() if tracker == "tensorboard" else value

    good = [own for own in lines_of(CPU_RUN) if own["status"] == "ok"]
    fsdp = next(r for r in good if r["case"]["strategy"] == "fsdp" and not r["emulated"])
    emulated = next(r for r in good if r["emulated"] and r["summary"]["forecast_step_ms_low"])
    operator = next(r for r in good if r["case"]["variant"] == "compile")
    secret = {"env": {"PGPASSWORD": "hunter2", "REPO": "https://hunter2@host/x"}}
    records = [
        seeded(fsdp, 0),
        seeded(emulated, 1),
        seeded(fsdp, 2, shared_device=True),
        seeded(operator, 3),
        seeded(operator, 4, status="incorrect"),
        seeded(failing(workload=f"../{HOSTILE}" * 5, **secret)[0], 5),
    ]
    said, runs, (page,) = export(save(tmp_path / "run", records[:5]))
    assert "Wrote 5 launches" in said and len(runs) == 5 and page.lower().startswith("<!doctype")
    for seed, prefix in enumerate(("", "emulated/", "shared_gpu/", "")):
        run, summary = with_seed(runs, seed), records[seed]["summary"]
        numbers = {prefix + k: stored(v) for k, v in summary.items() if type(v) in (int, float)}
        assert {name: own for name, own in run.metrics.items() if name in numbers} == numbers
        assert all(name.startswith(prefix) for name in (*run.metrics, *run.series))
        assert not [k for k, v in summary.items() if v is None and prefix + k in run.metrics]
        assert ("EMULATED" in run.name, "SHARED GPU" in run.name) == (seed == 1, seed == 2)
    first, pace = with_seed(runs, 0), fsdp["summary"]["pace_rank"]
    assert pace == 1 and first.series == {
        f"steps/{name}": stored(fsdp["ranks"][pace][name])
        for name in ("step_ms", "host_ms", "wait_ms")
    }
    gathers = fsdp["summary"]["collectives"]["all_gather"]
    assert first.metrics["collectives/all_gather/bytes"] == gathers["bytes"]
    assert (first.parameters["strategy"], float(first.parameters["world_size"])) == ("fsdp", 2)
    wrong = with_seed(runs, 4)
    assert (wrong.status, wrong.metrics, wrong.series) == ("incorrect", {}, {})

    # The folder has moved, and has a new record and one that a tracked job has saved again.
    shutil.move(tmp_path / "run", tmp_path / "moved")
    records[0] |= {"summary": fsdp["summary"] | {"step_ms_mean": 12.5}}
    said, again, pages = export(save(tmp_path / "moved", records[::-1]))
    assert "Wrote 2 launches" in said and "4 launches were there already" in said
    assert len(again) == 6 and len(pages) == 1 and pages != [page]
    assert [with_seed(again, n) for n in range(1, 5)] == [with_seed(runs, n) for n in range(1, 5)]
    updated = with_seed(again, 0)
    assert (updated.metrics["step_ms_mean"], updated.series) == (12.5, first.series)
    failed = with_seed(again, 5)
    assert (failed.status, failed.metrics) == ("oom", {}) and "hunter2" not in repr(failed)
    assert failed.parameters["model"] == f"../{HOSTILE}" * 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "out"]


def test_mlflow_takes_a_tracking_uri_and_any_number_of_steps(tmp_path, capsys):
    (record,) = launches([1.0])
    record["ranks"][0] |= {"step_ms": [n / 7 for n in range(1200)], "host_ms": []}
    words = (save(tmp_path / "run", [record]), f"sqlite:///{tmp_path}/mlflow.db", "format=mlflow")
    assert command(capsys, "export", *words, "project=it's mine").status == 0
    (run,), _ = read_mlflow(tmp_path, "it's mine")
    assert run.series == {"steps/step_ms": record["ranks"][0]["step_ms"]}
    said = command(capsys, "export", words[0], "odd://me:hunter2@store", "format=mlflow")
    assert said.status == 2 and "Cannot export to odd:" in said.err and "hunter2" not in said.err


EXPORT_ALL = """
import sys
from orchestrator.cli.main import main
done = [main(["export", "run", name, f"format={name}"]) for name in sys.argv[1:]]
from mlflow.telemetry import get_telemetry_client
print(done, get_telemetry_client(), "torch" in sys.modules)
"""


def test_nothing_is_sent_whatever_the_shell_says(product):
    """Every address and proxy that the clients could use leads to a socket of this test."""
    save(product.folder / "run", launches([1.0]))
    (product.folder / "config-defaults.yaml").write_text("stray: {value: 1}")
    (home := product.folder / "home").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        names = ("http_proxy", "https_proxy", "MLFLOW_TRACKING_URI", "WANDB_BASE_URL")
        # Not this process's variables: MLflow's telemetry is off under pytest and in CI.
        environ = {name: product.environ()[name] for name in ("PATH", "PYTHONPATH", "TEST_TAG")}
        environ |= dict.fromkeys(names, url) | {"HOME": str(home), "WANDB_MODE": "online"}
        environ |= {"WANDB_API_KEY": "k" * 40, "WANDB_RUN_ID": "other", "WANDB_SWEEP_ID": "other"}
        words = [sys.executable, "-c", EXPORT_ALL, *READERS]
        done = subprocess.run(words, env=environ, capture_output=True, text=True, timeout=200)
        assert done.stdout.splitlines()[-1] == "[0, 0, 0] None False", done.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    (run,), _ = read_wandb("wandb")
    assert "stray" not in run.parameters and not list(home.iterdir())
    assert not [p for p in Path("wandb").rglob("*") if p.is_file() and b"k" * 40 in p.read_bytes()]


def test_a_missing_client_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    said = command(capsys, "export", CPU_RUN, "out", "format=mlflow")
    assert said.status == 2 and "pip install mlflow-skinny" in said.err and not Path("out").exists()
