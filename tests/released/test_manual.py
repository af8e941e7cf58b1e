"""Every command of the released manual is still accepted, with the files that it lists."""

import shutil
import sys
from copy import deepcopy
from pathlib import Path

import pytest

from .support import DATA, RUNS, command, copy_run, launches, python, records_of, released, save

MANUAL = released("manual")


def preflight():
    """The stored collectives, as if they had also run between two nodes."""
    within = [r for r in records_of(RUNS["sweep"]) if r["case"]["workload"] == "all_reduce"]
    between = deepcopy(within)
    for number, record in enumerate(between):
        record["id"] = f"{number:016x}"
        record["case"]["workload_args"]["nodes"] = 2
    return within + between


def prepare(line):
    shutil.copytree(DATA / "manual", ".", dirs_exist_ok=True)
    code = Path("my_operator.py" if "+op=file" in line else "my_model.py").read_text()
    Path("../main").mkdir()
    for file in ("mine.py", "../main/mine.py"):
        Path(file).write_text(code + "\n\ndef backend(module):\n    return module\n")
    Path("runs/a/graphs").mkdir(parents=True)
    (script,) = RUNS["inspected"].glob("graphs/*.py")
    shutil.copyfile(script, "runs/a/graphs/gpt2_bb07f548_1.py")
    save("runs/preflight", preflight())


@pytest.mark.parametrize("line", MANUAL["planned lines"])
def test_a_command_that_measures_plans_as_many_cases(line):
    prepare(line)
    if "~/envs/torch-2.14" in line:
        Path("envs").mkdir()
        Path("envs/torch-2.14").symlink_to(sys.prefix)
        said = python(f"-m orchestrator {line} dry_run=true", HOME=str(Path.cwd()))
    else:
        said = command(f"{line} dry_run=true")
    # The preflight has gained this test.
    lines = [own for own in said.lines if "collective.span=pairs" not in own]
    gained = len(lines) - MANUAL["planned lines"][line]
    # The smoke suite has a case for every option, also for new ones.
    assert gained >= 0 if "suite=smoke" in line else gained == 0


@pytest.mark.parametrize("line", MANUAL["written files"])
def test_a_command_that_reads_works_on_stored_runs(line):
    prepare(line)
    for name in ("first", "sweep"):
        copy_run("sweep", f"runs/{name}")
    models = records_of(RUNS["format1-h100.jsonl"])[:4]
    for name, records in (("main", models[:1]), ("mine", models[:1]), ("executors", models)):
        save(f"runs/{name}", [one for record in records for one in launches(record)])
    assert command(line).lines
    assert all(Path(file).stat().st_size for file in MANUAL["written files"][line])


def test_doctor_passes_on_the_cpu():
    assert python("-m orchestrator doctor", CUDA_VISIBLE_DEVICES="").lines
