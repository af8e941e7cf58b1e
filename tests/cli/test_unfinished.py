"""What a stored run lacks of its plan is what `resume` would run."""

import shutil

import pytest

from orchestrator.cli.command import read_cases

from ..released.support import RESULTS
from ..stored import command, lines_of, save


@pytest.mark.parametrize("name", RESULTS)
def test_a_finished_run_lacks_nothing(name):
    assert read_cases(RESULTS[name])[0].unfinished is None


def test_a_files_operator_is_planned_without_its_variants_and_dtype(product):
    (product.folder / "own.py").write_text(
        "import torch\ndef make(shape):\n"
        "    return {'a': torch.neg, 'b': torch.negative}, (torch.ones(shape),)\n"
    )
    run = product.run("op=file", "op.path=own.py", "shapes=[[4],[8]]", "steps=3", "warmup=1")
    assert len(run.records) == 4 and read_cases(run.out)[0].unfinished is None
    unfinished = read_cases(save(run.out, run.records[:2]) / "results.jsonl")[0].unfinished
    assert unfinished.text == "1 of 3 planned cases has no result."
    assert unfinished.absent == ["own.py 8 auto"]


def test_a_search_lacks_only_its_verdict(tmp_path):
    run = shutil.copytree(RESULTS["best"], tmp_path / "run")
    (run / "search.json").unlink()
    assert read_cases(run)[0].unfinished.text.startswith("The search has not finished")


@pytest.mark.parametrize("text", ["", "[]", '{"cases": [{"id": "a", "case": 1}], "points": []}'])
def test_a_damaged_plan_is_a_warning(tmp_path, capsys, text):
    run = shutil.copytree(RESULTS["sweep"], tmp_path / "run")
    (run / "plan.json").write_text(text)
    said = command(capsys, "compare", run, run)
    assert said.status == 0 and "so the run may be incomplete" in said.err


def test_markdown_says_what_an_incomplete_run_lacks(tmp_path, capsys):
    run, page = shutil.copytree(RESULTS["sweep"], tmp_path / "run"), tmp_path / "a.md"
    records = lines_of(run)
    assert command(capsys, "export", run, page).status == 0 and "INCOMPLETE" not in page.read_text()
    save(run, [own for own in records if own["id"] != records[0]["id"]])
    assert command(capsys, "export", run, page).status == 0
    planned = len({own["id"] for own in records})
    assert f"**INCOMPLETE.** 1 of {planned} planned cases has no result." in page.read_text()
    assert "\n- Without a result: `" in page.read_text()
