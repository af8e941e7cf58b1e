"""`paired`, with real launches."""

import json
import site
import subprocess
import sys
import venv

import pytest

from ..product import records_in, wait_until
from ..stored import command

OPERATOR = """
import os, sys, time, torch
from where import SECONDS


def make():
    with open(os.environ["TURNS"], "a") as turns:
        print(os.path.basename(os.getcwd()), os.getpid(), sys.prefix, file=turns)
    return (lambda x: (time.sleep(SECONDS), x + 1)[1]), (torch.randn(4),)
"""
WORDS = ("paired", "op=file", "op.path=mine.py", "steps=3", "warmup=1")


def environment(folder, seconds):
    """One with all that ours has but this project, and with a module of its own."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    ours = [path for path in sys.path if path.endswith("-packages")] or site.getsitepackages()
    (packages / "ours.pth").write_text("\n".join(ours))
    (packages / "where.py").write_text(f"SECONDS = {seconds}")
    return folder


def test_two_environments_take_turns_until_the_verdict_is_clear(product, capsys):
    root, sides = product.folder, []
    for side, seconds in (("base", 0.02), ("new", 0.2)):
        (root / side).mkdir()
        (root / side / "mine.py").write_text(OPERATOR)
        sides += [
            f"{side}.dir={side}",
            f"{side}.python={environment(root / f'{side}-env', seconds)}",
        ]
    run = product.run(*WORDS, *sides, "format=json", TURNS=str(root / "turns"))
    assert run.status == 1, run.stderr
    found = json.loads(run.stdout)
    time = found["cases"][0]["time"]
    rounds = time["launches"][0]
    assert (time["verdict"], time["basis"]) == ("slower", "rounds") and time["new"] >= 200
    assert rounds >= 3 and "verdict on time was clear" in found["notes"][0]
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
    words = ("op=add", "shapes=[[64]]", "variants=[eager]", "steps=9", "new.dtypes=[float64]")
    run = product.run("paired", *words, "budget_s=1")
    text = " ".join(run.stdout.split())
    assert "stopped after 1 round, as another would not have fitted" in text, run.stderr
    assert "One replicate proves little" in text and "dtype float32 -> float64" in text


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
        ("new.out=x", "no setting of one side"),
        ("budget_s=soon", "number of seconds"),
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
