"""A case's command in the report gives the same case in any directory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.cli.command import read_cases
from orchestrator.report.page import render_page

from ..stored import launches, lines_of, save

NET = "import torch\ndef make():\n    return torch.nn.Linear(2, 2), (torch.ones(2, 2),)\n"


def test_a_command_with_a_relative_path_runs_elsewhere(product, tmp_path_factory):
    (product.folder / "net.py").write_text(NET)
    run = product.run("model=file", "model.path=net.py:make", "steps=2")
    (case,) = cases = read_cases(run.out)
    assert json.dumps(case.command_from_anywhere) in render_page([cases])
    environ = product.environ()
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    subprocess.run(
        ["bash", "-c", case.command_from_anywhere], env=environ, cwd=elsewhere, check=True
    )
    ((again,),) = map(lines_of, product.folder.glob("runs/*"))
    assert (again["status"], again["id"]) == ("ok", run.record["id"])
    assert again["arguments"] == run.record["arguments"]


@pytest.mark.parametrize(
    ("case", "word", "needed"),
    [
        ({}, "seed=1", False),
        ({"workload_args": {"family": "hf", "id": "org/model"}}, "seed=1", False),
        ({"workload_args": {"family": "hf", "id": "saved"}}, "seed=1", True),
        ({"executor": "file", "executor_args": {"path": "mine.py:wrap"}}, "seed=1", True),
        ({"optimizer": "mine.Lion"}, "seed=1", True),
        ({}, "network.results=[runs/net]", True),
        ({}, "network.results=/runs/net", False),
    ],
)
def test_only_a_case_with_files_there_goes_to_its_runs_home(tmp_path, case, word, needed):
    (tmp_path / "a b/saved").mkdir(parents=True)
    run = save(tmp_path / "run", launches([1], record={"arguments": [word]}, **case))
    (run / "request.json").write_text(json.dumps({"schema": 1, "home": str(tmp_path / "a b")}))
    (found,) = read_cases(run)
    expected = f"(cd '{tmp_path}/a b' && {found.command})" if needed else found.command
    assert found.command_from_anywhere == expected
