"""`paired`, with real launches."""

import json
import site
import subprocess
import sys
import venv

import pytest

from orchestrator.benchmarks.registry import cases_of
from orchestrator.compare.gate import of_two_runs
from orchestrator.compare.paired import progress_line, why_stop
from orchestrator.compare.policy import Policy

from ..product import records_in, wait_until
from ..stored import around, command, decoded, launches

OPERATOR = """
import os, sys, time, torch
from library import SECONDS


def make():
    with open(os.environ["TURNS"], "a") as turns:
        print(os.path.basename(os.getcwd()), os.getpid(), sys.prefix, file=turns)
    return (lambda x: (time.sleep(SECONDS), x + 1)[1]), (torch.randn(4),)
"""
WORDS = ("paired", "op=file", "op.path=mine.py", "steps=3", "warmup=1")


def environment(folder, checkout):
    """One with all that ours has but this project, and with `checkout` installed for editing."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    ours = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "ours.pth").write_text("\n".join([*ours, str(checkout / "src")]))
    return folder


def test_two_environments_take_turns_until_the_verdict_is_clear(product, capsys):
    root, sides = product.folder, []
    for side, seconds in (("base", 0.02), ("new", 0.2)):
        (root / side / "src").mkdir(parents=True)
        (root / side / "mine.py").write_text(OPERATOR)
        (root / side / "src/library.py").write_text(f"SECONDS = {seconds}")
        python = environment(root / f"{side}-env", root / "new")
        sides += [f"{side}.dir={side}", f"{side}.python={python}"]
    (root / "policy.yaml").write_text("thresholds: {time: 50%}")
    run = product.run(
        *WORDS, *sides, "format=json", "policy=policy.yaml", TURNS=str(root / "turns")
    )
    assert run.status == 1, run.stderr
    found = json.loads(run.stdout)
    time = found["cases"][0]["time"]
    rounds = time["launches"][0]
    assert (time["verdict"], time["basis"]) == ("slower", "rounds") and time["new"] >= 200
    assert rounds >= 3 and "had a verdict" in found["notes"][0]
    turns = [line.split() for line in dict.fromkeys((root / "turns").read_text().splitlines())]
    assert [side for side, _, _ in turns] == (["base", "new", "new", "base"] * rounds)[: 2 * rounds]
    assert len({pid for _, pid, _ in turns}) == 2 * rounds
    assert all(prefix == str(root / f"{side}-env") for side, _, prefix in turns)
    assert [record["replicate"] for record in records_in(run.out / "new")] == list(range(rounds))
    for folders in ([run.out], [run.out / "base", run.out / "new"]):
        assert (
            json.loads(command(capsys, "compare", *folders, "--json").out)["cases"]
            == found["cases"]
        )


def test_the_budget_ends_it(product):
    (product.folder / "own.yaml").write_text("settings: {op: add, replicates: 3}")
    words = ("suite=own.yaml", "shapes=[[64]]", "variants=[eager]", "new.dtypes=[float64]")
    run = product.run("paired", *words, "budget_s=1")
    text = " ".join(run.stdout.split())
    assert "stopped after 1 round, as another would not have fitted" in text, run.stderr
    assert "One replicate proves little" in text and "dtype float32 -> float64" in text


def test_it_waits_for_a_figure_that_looks_worse_and_pairs_every_case():
    def after(rounds, gib):
        def side(gib, **case):
            memory = [int(amount * 2**30) for amount in around(gib)]
            own = {"summary": {"peak_resident_bytes": memory}, "device": "cpu"}
            cases = launches([100] * 5, **own), launches([100] * 5, strategy="fsdp", **own, **case)
            return cases_of(decoded(record for case in cases for record in case[:rounds]))

        result = of_two_runs(side(1), side(gib, strategy_args={"wrap": "whole"}), Policy(), True)
        assert len(result.rows) == 2
        return why_stop(result, Policy(), rounds, late=False), bool(result.violations)

    assert after(3, 1) == ("every time had a verdict", False)
    assert after(3, 4) == (None, False)
    assert after(4, 4) == ("every time had a verdict", True)


def test_progress_says_what_the_verdicts_are():
    def side(*times):
        cases = (launches(own, seed=seed) for seed, own in enumerate(times))
        return cases_of(decoded(record for case in cases for record in case))

    new = side(around(150), around(100), [100, 80, 125, 90, 110])
    result = of_two_runs(side(*[[100] * 5] * 3), new, Policy(), True)
    assert progress_line(5, result) == "round 5: 1 slower, 1 same, 1 undecided"
    assert progress_line(2, result) == "round 2: 3 undecided"


def test_nothing_outlives_a_kill(product):
    process = product.start("paired", "op=add", "shapes=[[64]]")
    wait_until(
        lambda: (process.out / "base/request.json").exists() and len(product.processes()) > 2
    )
    process.kill()
    product.finish(process)
    wait_until(lambda: not product.processes())
    assert not (process.out / "new").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("new.stpes=3", "On the new side: "),
        ("replicates=3", "takes no replicates"),
        ("new.out=x", "not a setting of one side"),
        ("budget_s=soon", "budget_s takes a number above 0"),
        ("new.python=/nowhere", "neither a Python nor"),
        ("new.python=bare", "-m pip install torch hydra-core"),
        ("new.dir=nowhere", "is not a folder"),
    ],
)
def test_a_bad_side_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, word, message):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    said = command(capsys, "paired", "model=gpt2-tiny", word)
    assert said.status == 2 and message in said.err
    assert not (tmp_path / "runs").exists()
