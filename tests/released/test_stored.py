"""Folders that the release wrote still load, resume and export."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest

import orchestrator

from .support import (
    RESULTS,
    RUNS,
    TEXT,
    assert_as_released,
    assert_columns,
    assert_rows,
    command,
    copy_files,
    copy_run,
    launches,
    read_json,
    records_of,
    released,
    rows_of,
    save,
    tables_of,
)

TABLES = ("cases", "ranks", "samples")
EXPORTED = ("sweep", "inspected", "format1-h100.jsonl")


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def interrupt(folder, *lost):
    """Takes out the lines with these numbers, and returns what is left."""
    file = folder / "results.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(line for number, line in enumerate(lines) if number not in lost))
    return file.read_bytes()


def numbers_of(records, **case):
    return [n for n, record in enumerate(records) if case.items() <= record["case"].items()]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("run", RESULTS)
def test_every_stored_value_is_in_the_frame(run, table):
    frame = orchestrator.load(RESULTS[run], table)
    assert_rows(tables_of(records_of(RESULTS[run]))[table], rows_of(frame))
    folder = RESULTS[run] if RESULTS[run].is_dir() else RESULTS[run].parent
    assert set(frame["folder"]) == {str(folder)}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("run", released("columns")["load"])
def test_a_frame_has_the_released_columns_and_dtypes(run, table):
    assert_columns(orchestrator.load(RESULTS[run], table), released("columns")["load"][run][table])


def test_load_takes_a_folder_or_its_file_and_gives_the_cases_by_default():
    cases = orchestrator.load(RUNS["sweep"], table="cases")
    pd.testing.assert_frame_equal(orchestrator.load(str(RUNS["sweep"] / "results.jsonl")), cases)


def test_load_warns_of_a_torn_last_line_and_reads_the_rest():
    file = copy_run("largest") / "results.jsonl"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.warns(UserWarning):
        assert list(orchestrator.load("largest")["batch_size"]) == [1]


def test_load_reads_the_shards_that_jobs_left_behind():
    run = copy_run("sweep")
    lines = (run / "results.jsonl").read_text().splitlines(keepends=True)
    (run / "shards").mkdir()
    (run / "shards" / "0.jsonl").write_text("".join(lines[3:]))
    (run / "results.jsonl").write_text("".join(lines[:3]))
    assert sorted(orchestrator.load(run)["id"]) == sorted(json.loads(one)["id"] for one in lines)
    assert command("resume sweep dry_run=true").lines == []


@pytest.mark.parametrize(
    ("run", "status"),
    [("sweep", 0), ("largest", 0), ("best", 0), ("inspected", 0), ("format1", 1)],
)
def test_resuming_a_finished_run_only_prints(run, status):
    before = contents(copy_run(run))
    assert command(f"resume {run} dry_run=true").lines == []
    said = command(f"resume {run}")
    assert said.status == status and said.out
    assert contents(Path(run)) == before
    frame = orchestrator.resume(run)
    assert sorted(frame["id"]) == sorted(record["id"] for record in records_of(run))
    assert frame.attrs["folder"] == run and frame.attrs["job"] is None
    assert (frame.attrs["search"] is None) == (run not in ("largest", "best"))


@pytest.mark.parametrize("run", ["largest", "best"])
def test_a_finished_search_gives_its_stored_verdict(run):
    verdict = read_json(copy_run(run) / "search.json")
    del verdict["schema"]
    assert_as_released(verdict, orchestrator.resume(run).attrs["search"])


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        ("--retry", 2),
        ("--retry=error", 2),
        ("--retry=oom,timeout", 0),
        ("replicates=3", 17),
        ("timeout_s=5 compile_timeout_s=60", 0),
    ],
)
def test_resume_lists_what_its_words_add(words, lines):
    before = contents(copy_run("format1"))
    Path("mine.py").write_text("def make(): ...\ndef uneven(): ...\ndef broken(): ...\n")
    assert len(command(f"resume format1 {words} dry_run=true").lines) == lines
    assert contents(Path("format1")) == before


@pytest.mark.parametrize("run", ["sweep", "format1"])
def test_resume_misses_a_lost_record_of_any_model_or_collective(run):
    copy_files()
    lost = [n for n, record in enumerate(records_of(RUNS[run])) if not record["group"]]
    interrupt(copy_run(run), *lost)
    assert len(command(f"resume {run} dry_run=true").lines) == len(lost)


def test_an_interrupted_sweep_runs_only_what_is_missing(product):
    copy_files()
    run, stored = copy_run("sweep").absolute(), records_of(RUNS["sweep"])
    lost = [
        *numbers_of(stored, strategy="ddp", precision="fp32"),
        *numbers_of(stored, world_size=16),
        *numbers_of(stored, workload="adamw", shape=[32, 16]),
        *numbers_of(stored, variant="by_hand"),
        *numbers_of(stored, workload="all_reduce", shape=[256]),
    ]
    assert len(lost) == 7
    kept, plan = interrupt(run, *lost), (run / "plan.json").read_bytes()
    # The plan is in the folder, and the last write was torn.
    Path("kinds.yaml").unlink()
    (run / "results.jsonl").write_bytes(kept + b'{"schema": 1, "id": "')

    done = product.resume(run)

    assert done.status == 0, done.stderr
    assert (run / "results.jsonl").read_bytes().startswith(kept)
    assert (run / "plan.json").read_bytes() == plan
    added = records_of(run)[len(stored) - len(lost) :]
    assert sorted(record["id"] for record in added) == sorted(stored[n]["id"] for n in lost)
    fields = ("replicate", "status", "case", "group", "arguments", "emulated")
    assert_as_released(
        {stored[n]["id"]: {key: stored[n][key] for key in fields} for n in lost},
        {record["id"]: record for record in added},
    )
    assert command("resume sweep dry_run=true").lines == []


def test_an_interrupted_search_goes_on_without_repeating_a_trial(product):
    run = copy_run("largest").absolute()
    verdict, kept = read_json(run / "search.json"), interrupt(run, 1)
    (run / "search.json").unlink()

    done = product.resume(run)

    assert done.status == 0, done.stderr
    assert (run / "results.jsonl").read_bytes().startswith(kept)
    assert [r["id"] for r in records_of(run)] == [r["id"] for r in records_of(RUNS["largest"])]
    verdict["winners"][0]["finding"] = TEXT
    del verdict["notes"]
    # Whether a smaller batch is also named as the fastest depends on the clock.
    found = read_json(run / "search.json")
    assert_as_released(verdict, found | {"winners": found["winners"][:1]})


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("run", EXPORTED)
def test_the_json_export_has_every_stored_value(run, table):
    copy_run(run)
    assert command(f"export {run} rows.json table={table}").status == 0
    assert_rows(tables_of(records_of(run))[table], read_json("rows.json"))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("run", EXPORTED)
def test_csv_and_parquet_have_every_stored_value_with_what_is_nested_as_json(run, table):
    copy_run(run)
    expected = tables_of(records_of(run))[table]
    for row in expected:
        row.pop("ranks", None)
    for file in ("rows.csv", "rows.parquet"):
        assert command(f"export {run} {file} table={table}").status == 0
    with Path("rows.csv").open(newline="", encoding="utf-8-sig") as file:
        texts = list(csv.DictReader(file))
    typed = rows_of(pd.read_parquet("rows.parquet"))
    columns = set(" ".join(released("columns")["load"][run][table].values()).split())
    for rows in (texts, typed):
        assert columns - {"folder", "ranks"} <= rows[0].keys() and "ranks" not in rows[0]
    for old, as_text, as_typed in zip(expected, texts, typed, strict=True):
        for key, value in old.items():
            if isinstance(value, dict | list):
                assert_as_released(value, json.loads(as_text[key]))
                assert_as_released(value, json.loads(as_typed[key]))
            elif isinstance(value, int | float) and not isinstance(value, bool):
                assert float(as_text[key]) == as_typed[key] == value, key
            else:
                assert as_typed[key] == value, key
                assert as_text[key] == ("" if value is None else str(value)), key


def test_csv_guards_formulas_and_marks_text_that_is_not_ascii():
    record = records_of(RUNS["largest"])[0]
    record["case"]["workload"] = "=café"
    save("run", [record])
    assert command("export run rows.csv").status == 0
    data = Path("rows.csv").read_bytes()
    assert data.startswith(b"\xef\xbb\xbf") and ",'=café,".encode() in data


def dashboard(run):
    """The dashboard follows a figure by its name and its unit."""
    if run == "replicated":
        save(run, launches(records_of(RUNS["format1-h100.jsonl"])[0], noise=0.01))
    else:
        copy_run(run)
    assert command(f"export {run} bench.json format=github").status == 0
    entries = read_json("bench.json")
    assert len({entry["name"] for entry in entries}) == len(entries)
    return {entry.pop("name"): entry for entry in entries}


@pytest.mark.parametrize("run", released("dashboard"))
def test_the_dashboard_gets_the_released_names_units_and_values(run):
    assert_as_released(released("dashboard")[run], dashboard(run))


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_has_a_report(run):
    copy_run(run)
    assert command(f"report {run} out=page.html").status == 0
    assert "<html" in Path("page.html").read_text()
