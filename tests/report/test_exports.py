"""`export`, read back by other programs' parsers."""

import csv
import json
import shutil

import pandas as pd
import pytest

import orchestrator

from ..stored import CPU_RUN, GPU_RUN, around, command, failing, launches, lines_of, save

READERS = {
    "csv": lambda path: pd.read_csv(path, dtype=str),
    "parquet": pd.read_parquet,
    "json": lambda path: pd.DataFrame(json.loads(path.read_text())),
}


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("table", ["cases", "ranks", "samples"])
def test_figures_come_back_exactly(tmp_path, capsys, kind, table):
    file = tmp_path / f"new folder/a.{kind}"
    assert command(capsys, "export", CPU_RUN, file, f"table={table}").status == 0
    found, loaded = READERS[kind](file), orchestrator.load(CPU_RUN, table)
    assert list(found["id"]) == list(loaded["id"])
    numbers = loaded.select_dtypes("number").astype(float)
    pd.testing.assert_frame_equal(found[numbers.columns].astype(float), numbers, check_exact=True)
    if table == "cases":
        nested = found["environment"].map(json.loads) if kind != "json" else found["environment"]
        assert list(nested) == [record["environment"] for record in lines_of(CPU_RUN)]


def test_names_are_no_formulas(tmp_path, capsys):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", 'a,"b"\r\n=1', "größe", "caf\udce9"]
    save(tmp_path, *(launches([1], workload=name, summary={"final_loss": -1.5}) for name in names))
    for table in ("samples", "cases"):
        command(capsys, "export", tmp_path, tmp_path / "a.csv", f"table={table}")
        with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        found = list(dict.fromkeys(row["workload"] for row in rows))
        assert found == [*(f"'{name}" for name in names[:6]), *names[6:8], "caf\\udce9"]
    assert rows[0]["final_loss"] == "-1.5" and rows[0]["bus_gb_per_s"] == ""
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    command(capsys, "export", tmp_path, tmp_path / "a.parquet")
    assert list(pd.read_parquet(tmp_path / "a.parquet")["workload"][:8]) == names[:8]


def test_markdown_has_a_row_for_each_case(tmp_path, capsys):
    save(tmp_path, launches(around(100)), failing(workload="a|b"))
    command(capsys, "export", tmp_path, tmp_path / "a.md")
    lines = (tmp_path / "a.md").read_text().splitlines()
    assert lines[4].startswith("| `gpt2 eager` | ok | 100.0 ms | 0.2% | 5 |")
    assert lines[5].startswith("| `a\\|b eager` | oom | - |") and lines[7].endswith("It ran out.")


def test_githubs_names_do_not_depend_on_the_other_cases(tmp_path, capsys):
    def benches(source):
        command(capsys, "export", source, tmp_path / "a.json", "format=github")
        return json.loads((tmp_path / "a.json").read_text())

    whole = benches(GPU_RUN)
    assert len({bench["name"] for bench in whole}) == len(whole) == 2 * len(lines_of(GPU_RUN))
    assert benches(save(tmp_path / "one", lines_of(GPU_RUN)[:1])) == whole[:2]
    time, memory = benches(save(tmp_path / "five", launches(around(100)), failing(seed=1)))
    assert (time["value"], time["unit"], time["range"]) == (pytest.approx(100), "ms", "± 0.196")
    assert (memory["value"], memory["unit"]) == (16258807808 / 2**20, "MiB")
    assert any("EMULATED: compute" in bench["name"] for bench in benches(CPU_RUN))


def test_githubs_names_stay_in_their_cell_and_apart(tmp_path, capsys):
    save(tmp_path, *(launches([1], workload=name) for name in ("`@me`\n# a", "a|b", "a/b")))
    command(capsys, "export", tmp_path, tmp_path / "a.json", "format=github")
    names = [bench["name"] for bench in json.loads((tmp_path / "a.json").read_text())]
    assert names[0].startswith("'@me'\\n# a eager") and names[2].startswith("a/b eager")
    assert len(set(names)) == 6 and not set("".join(names)) & set("`|\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("export run run/results.jsonl format=json", "is not overwritten"),
        ("export run run/plan.json", "is not overwritten"),
        ("report run out=run/results.jsonl", "is not overwritten"),
        ("export run a.xlsx", "names no format"),
        ("export run a.md table=ranks", "goes with CSV"),
        ("export run a.csv table=rank", "Did you mean ranks?"),
        ("export . a.csv", "such as run"),
        ("export nowhere a.csv", "Cannot read results from nowhere"),
        ("export run run/plan.json/a.csv", "Cannot write"),
        ("report run a.html", "write out=a.html"),
        ("export run tb format=tensorboard table=ranks", "goes with CSV"),
        ("export run tb format=tensorboard project=mine", "project goes with"),
        ("export run tb format=tensorbord", "Did you mean tensorboard?"),
        ("export run sqlite:///a.db format=wandb", "Only format=mlflow takes a URI"),
        ("export run run/plan.json format=mlflow", "name a folder"),
        ("export run run/plan.json/tb format=tensorboard", "Cannot write"),
        ("export nowhere tb format=wandb", "Cannot read results"),
        ("report run out=fig.png", "must end in .html"),
        ("report run out=page.html.gz", "must end in .html"),
        ("report run out=rows.parquet", "use `export`"),
    ],
)
def test_bad_requests_lose_nothing(tmp_path, monkeypatch, capsys, words, message):
    def files(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(CPU_RUN, tmp_path / "run")
    said = command(capsys, *words.split())
    assert said.status == 2 and message in said.err and files(run) == files(CPU_RUN)
    assert list(tmp_path.iterdir()) == [run]


def test_a_report_on_a_folder_of_runs_leaves_out_those_without_results(tmp_path, capsys):
    save(tmp_path / "runs/empty")
    assert "No run in" in command(capsys, "report", tmp_path / "runs").err
    (tmp_path / "runs/started").mkdir()
    (tmp_path / "runs/started/request.json").touch()
    save(tmp_path / "runs/whole", launches([1.0], workload="the-one"))
    said = command(capsys, "report", tmp_path / "runs")
    assert said.status == 0 and "the-one" in (tmp_path / "runs/report.html").read_text()
    assert said.err.splitlines() == [
        f"note: {tmp_path}/runs/{name} has no results yet, and is left out."
        for name in ("empty", "started")
    ]
