"""A results folder of each format opens whole, and a damaged one gets a message."""

import copy
import json
import shutil
import subprocess
import sys

import msgspec
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.results import decode
from orchestrator.results.case import Case

from ..product import ROOT
from ..stored import CPU_RUN, GPU_RUN, command, launches, lines_of, save

RECORDS = lines_of(CPU_RUN)


@pytest.mark.parametrize("path", [CPU_RUN, GPU_RUN], ids=lambda path: path.name)
@pytest.mark.parametrize("eager", [1000, 0])
def test_every_value_is_in_the_frames(path, eager, monkeypatch):
    monkeypatch.setattr(decode, "EAGER_UP_TO", eager)
    cases, ranks, samples = (
        orchestrator.load(path, name) for name in ("cases", "ranks", "samples")
    )
    each_rank, steps = (
        ranks.iterrows(),
        dict(list(samples.groupby(["id", "replicate", "rank"], observed=True))),
    )

    def holds(row, values):
        for name, value in values.items():
            assert row.isna()[name] if value is None else row[name] == value, name

    for (_, row), record in zip(cases.iterrows(), lines_of(path), strict=True):
        assert msgspec.convert(record["case"], Case).id == record["id"]
        assert list(pd.DataFrame(row["ranks"])["step_ms"]) == [
            r["step_ms"] for r in record["ranks"]
        ]
        for rank in record.pop("ranks"):
            series = {name: rank.pop(name) for name in ("step_ms", "host_ms", "wait_ms")}
            holds(next(each_rank)[1], rank | {"id": record["id"], "emulated": record["emulated"]})
            own = steps.pop((record["id"], record["replicate"], rank["rank"]), samples[:0])
            assert list(own["step"]) == list(range(len(series["step_ms"])))
            for name, values in series.items():
                assert list(own[name].dropna()) == (values or [])
        holds(row, record.pop("case") | record.pop("summary") | record)
    assert not steps and next(each_rank, None) is None


def test_the_folder_still_resumes(tmp_path, capsys, monkeypatch):
    run = shutil.copytree(CPU_RUN, tmp_path / "run")
    # As on another machine, whatever this one has where the run began.
    request = json.loads((run / "request.json").read_text())
    (run / "request.json").write_text(json.dumps(request | {"home": str(tmp_path / "gone")}))
    monkeypatch.chdir(tmp_path)
    assert "gpt2-tiny" in command(capsys, "resume", run).out
    more = "resume", run, "replicates=3", "dry_run=true"
    said = command(capsys, *more)
    assert said.status == 2 and "Cannot read mine.py" in said.err
    (tmp_path / "mine.py").write_text("def make(): ...\ndef uneven(): ...\ndef broken(): ...\n")
    said = command(capsys, *more)
    assert said.status == 0 and "all_reduce" in said.out and "mine.py:uneven" in said.out
    assert lines_of(run) == RECORDS


def test_fields_of_a_later_release_and_huge_counts_are_kept(tmp_path):
    later = launches([1], summary={"joules": 3.5, "flops_per_step": 2**60 + 1}, record={"tag": "a"})
    later[0]["ranks"][0]["fan"] = 9
    save(tmp_path, launches([1], workload="caf\udce9"), later)
    frame = orchestrator.load(tmp_path)
    assert frame.loc[1, ["joules", "tag", "flops_per_step"]].tolist() == [3.5, "a", 2**60 + 1]
    assert frame.loc[0, "workload"] == "caf\\udce9" and pd.isna(frame.loc[0, "joules"])
    assert orchestrator.load(tmp_path, "ranks").loc[1, "fan"] == 9


@pytest.mark.parametrize("table", ["cases", "ranks", "samples"])
def test_a_run_without_records_has_the_same_columns(tmp_path, table):
    empty = orchestrator.load(save(tmp_path), table)
    assert empty.empty and {"id", "workload", "folder"} <= set(empty.columns)


def places(tree, path=()):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree[:1])
    for key, value in items:
        yield (*path, key)
        yield from places(value, (*path, key)) if isinstance(value, dict | list) else ()


DAMAGE = st.sampled_from([(at, place) for at, own in enumerate(RECORDS) for place in places(own)])
WRONG = st.sampled_from([None, "x", -1, 0, 0.5, 1e308, [], {}, ["x"], float("nan"), KeyError])


def harm(folder, capsys, at, place, value):
    records = list(RECORDS)
    records[at] = node = copy.deepcopy(records[at])
    for key in place[:-1]:
        node = node[key]
    if value is KeyError:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    save(folder, records)
    for words in (
        ["compare", CPU_RUN, folder],
        ["report", CPU_RUN, folder, f"out={folder}/a.html"],
    ):
        said = command(capsys, *words)
        assert said.status < 2 or f"results.jsonl, line {at + 1}," in said.err


@given(DAMAGE, WRONG)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_damaged_value_is_named_or_harmless(tmp_path, capsys, damage, value):
    harm(tmp_path, capsys, *damage, value)


@pytest.mark.parametrize(
    "damage", [{"status": "OK"}, {"summary": {"mfu": "n/a"}}, {"case": {}}, {"schema": 2}], ids=str
)
def test_resume_refuses_an_invalid_record_as_report_does(tmp_path, capsys, damage):
    run = shutil.copytree(CPU_RUN, tmp_path / "run")
    save(run, [RECORDS[0], RECORDS[1] | damage, *RECORDS[2:]])
    before = (run / "results.jsonl").read_bytes()
    resumed, reported = (command(capsys, name, run) for name in ("resume", "report"))
    assert resumed.status == 2 and "results.jsonl, line 2," in resumed.err
    assert resumed == reported and (run / "results.jsonl").read_bytes() == before


def test_a_newer_file_is_refused_by_every_command(tmp_path, capsys):
    save(tmp_path, launches([1], record={"schema": 2}))
    for words in (["compare", CPU_RUN], ["report"], ["export"]):
        said = command(capsys, *words, tmp_path, *[tmp_path / "a.csv"] * (words == ["export"]))
        assert said.status == 2 and "has format 2" in said.err and "Upgrade" in said.err
    assert [path.name for path in tmp_path.iterdir()] == ["results.jsonl"]


def test_the_commands_import_neither_torch_nor_the_users_file(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    commands = [["report", CPU_RUN, "out=a.html"], ["compare", CPU_RUN, CPU_RUN]]
    commands += [["export", CPU_RUN, f"a.{kind}"] for kind in ("csv", "parquet", "json", "md")]
    code = (
        "import json, sys; from orchestrator.cli.main import main;"
        "print([main(words) for words in json.loads(sys.argv[1])], 'torch' in sys.modules)"
    )
    words = [sys.executable, "-c", code, json.dumps(commands, default=str)]
    done = subprocess.run(words, cwd=tmp_path, env={"PYTHONPATH": ROOT}, capture_output=True)
    assert done.stdout.endswith(b"[0, 0, 0, 0, 0, 0] False\n"), done.stderr


def test_flops_that_a_users_formula_gave_as_a_float_open(tmp_path):
    record = copy.deepcopy(RECORDS[0])
    for part in (record["summary"], *record["ranks"]):
        part["flops_per_step"] = 2080.0
    (tmp_path / "results.jsonl").write_text(json.dumps(record) + "\n")
    for name in ("cases", "ranks"):
        assert set(orchestrator.load(tmp_path, name)["flops_per_step"]) == {2080}
