"""The examples of docs/extending.md, applied to a copy of the source and run for real."""

import json
import os
import re
import shutil
import subprocess
import sys

import pandas
import pytest

from .product import ROOT, TINY, without_interpreter

MODEL = (*TINY, "device=cpu", "warmup=1", "steps=3")
STEP = re.compile(
    r'(?ms)^```\w+\n# (orchestrator/[\w/.]+)(?:, (?:after "(.*?)"|at the end))?\n(.*?)^```'
)


def steps_of(title):
    sections = (ROOT / "docs" / "extending.md").read_text().split("\n### ")
    return STEP.findall(next(text for text in sections if text.startswith(title)))


class Copy:
    def __init__(self, root):
        self.root = root
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "orchestrator", root / "orchestrator", ignore=ignored)

    def apply(self, steps):
        for name, after, text in steps:
            file = self.root / name
            file.parent.mkdir(parents=True, exist_ok=True)
            lines = file.read_text().splitlines(keepends=True) if file.exists() else []
            (at,) = (
                [n + 1 for n, own in enumerate(lines) if after in own] if after else [len(lines)]
            )
            file.write_text("".join([*lines[:at], text, *lines[at:]]))

    def call(self, *words):
        environ = without_interpreter() | {"PYTHONPATH": str(self.root)}
        command = [sys.executable, "-m", "orchestrator", *words]
        return subprocess.run(command, cwd=self.root, env=environ, capture_output=True, text=True)

    def run(self, *words):
        done = self.call(*words)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def records(self, out):
        lines = (self.root / out / "results.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def complaint(self, *words):
        done = self.call(*words)
        assert done.returncode
        return " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


def test_the_examples_are_as_short_as_their_titles_say():
    assert [name.rpartition("/")[2] for name, _, _ in steps_of("A metric")] == [
        "collectors.py",
        "metrics.py",
    ]
    for title, place in (("An executor", "orchestrator/"), ("A kind", "benchmarks/fill/")):
        *new, (_, after, line) = steps_of(title)
        assert after and line.count("\n") == 1
        assert all(place in name and not os.path.lexists(ROOT / name) for name, _, _ in new)
    assert len(steps_of("An executor")) == 3


def test_a_new_metric_shows_everywhere(copy):
    copy.apply(steps_of("A metric"))
    assert "CPU time" in copy.run(*MODEL, "strategy=ddp", "out=base")
    (record,) = copy.records("base")
    spent = record["summary"]["cpu_ms"]
    assert spent == sum(rank["cpu_ms"] for rank in record["ranks"]) > 0 and record["ranks"][1:]

    (copy.root / "new").mkdir()
    record["summary"]["cpu_ms"] *= 2
    (copy.root / "new" / "results.jsonl").write_text(json.dumps(record))
    compared = copy.call("compare", "base", "new", "--json")
    (case,) = json.loads(compared.stdout)["cases"]
    assert (compared.returncode, case["time"]["ratio"]) == (1, 1)
    assert (case["cpu"]["ratio"], case["cpu"]["verdict"]) == (pytest.approx(2), "higher")
    (copy.root / "policy.yaml").write_text("thresholds: {cpu: 150%}")
    assert re.search(r"cpu +[\d.,]+ ms", copy.run("compare", "base", "new", "policy=policy.yaml"))

    copy.run("report", "base")
    assert "CPU time" in (copy.root / "base" / "report.html").read_text()
    copy.run("export", "base", "base.csv")
    assert pandas.read_csv(copy.root / "base.csv")["cpu_ms"][0] == pytest.approx(spent)

    fixed = ("strategy=single", "executor=eager", "checkpointing=none,full", "search.finalists=0")
    said = copy.run(*MODEL, *fixed, "search=best", "search.objective=cpu_ms", "out=search")
    best = min(copy.records("search"), key=lambda own: own["summary"]["cpu_ms"])
    assert re.search(r"(?m)^ .* CPU\b", said) and "best: CPU time" in said
    assert f"checkpointing={best['case']['checkpointing']}" in said.split("best:")[1]


def test_a_new_executor_runs_and_is_checked(copy):
    copy.apply(steps_of("An executor"))
    assert "Attention on one back end." in copy.run("list")
    copy.run(
        "-m",
        *MODEL,
        "executor=sdpa",
        "executor.kernel=math,flash_attention",
        "profile=true",
        "out=a",
    )
    for record, flash in zip(copy.records("a"), (False, True), strict=True):
        assert record["check"]["against"] == "eager"
        names = [row["name"] for row in record["ranks"][0]["profile"]["top"]]
        assert any("flash_attention" in name for name in names) == flash


def test_a_new_kind_goes_through_the_whole_pipeline(copy):
    copy.apply(steps_of("A kind"))
    sizes = "fill.elements=1024,8000000"
    assert "fill.elements=8000000" in copy.run("-m", "+fill=small", sizes, "device=cpu", "out=a")
    copy.run("resume", "a", "replicates=2")
    records = copy.records("a")
    assert [(r["case"]["kind"], r["status"]) for r in records] == [("fill", "ok")] * 4
    compared = copy.run("compare", "a", "along=fill.elements", "baseline=8000000", "--json")
    (case,) = json.loads(compared)["cases"]
    assert case["time"]["launches"] == [2, 2]
    copy.run("report", "a")
    assert "fill.elements=8000000" in (copy.root / "a" / "report.html").read_text()


@pytest.mark.parametrize(
    ("title", "left_out", "words", "error"),
    [
        ("A metric", 0, MODEL, "cpu_ms needs both a collector and a Metric"),
        ("A metric", 1, MODEL, "cpu_ms needs both a collector and a Metric"),
        ("An executor", 0, (*MODEL, "executor=sdpa"), "No module named"),
        ("An executor", 1, (*MODEL, "executor=sdpa"), "Unknown executor 'sdpa'"),
        ("An executor", 2, (*MODEL, "executor=sdpa"), "executor.name=sdpa is unknown"),
        ("A kind", 0, ("+fill=small",), "No module named"),
        ("A kind", 1, ("+fill=small",), "No module named"),
        ("A kind", 2, ("+fill=small",), "Unknown fill 'small'"),
        ("A kind", 3, ("+fill=small",), "Unknown key fill"),
    ],
)
def test_leaving_out_a_step_raises(copy, title, left_out, words, error):
    copy.apply(step for at, step in enumerate(steps_of(title)) if at != left_out)
    assert error in copy.complaint(*words)


@pytest.mark.parametrize(
    ("title", "old", "new", "words", "error"),
    [
        ("A metric", "fmean, total,", "fmean, None,", ("list",), "cpu_ms needs `ranks`"),
        ("A metric", '"lower"', "None", ("list",), "cpu_ms has a gate, so it needs `better`"),
        ("A metric", "Metric(", "dict.fromkeys([]) and Metric(", ("list",), "has no Metric"),
        ("An executor", "def hooks", "def hook", (*MODEL, "executor=sdpa"), "abstract"),
        ("A kind", "def table", "def tables", ("list",), "abstract"),
        ("A kind", "worker, time_metric", "worker, metric", ("list",), "lacks time_metric"),
        ("A kind", "def summarise", "def summary", ("+fill=small",), "lacks summarise"),
    ],
)
def test_an_incomplete_entry_raises(copy, title, old, new, words, error):
    copy.apply((name, after, text.replace(old, new)) for name, after, text in steps_of(title))
    assert error in copy.complaint(*words)


def test_a_new_mesh_degree_changes_no_id_and_reads_as_one(copy):
    code = (
        "from orchestrator.parallel.strategies import layout_of\n"
        "from tests.cases import machine, plan\n"
        "case = plan('+model=gpt2 +strategy=fsdp_tp world_size=8', machine(8)).case\n"
        "print(case.id, case.strategy_args, layout_of(case))"
    )

    def planned():
        environ = os.environ | {"PYTHONPATH": f"{copy.root}{os.pathsep}{ROOT}"}
        return subprocess.check_output([sys.executable, "-c", code], cwd=copy.root, env=environ)

    before = planned()
    degree = '    expert: int | Auto = setting(1, "Expert-parallel degree.", minimum=1)\n'
    copy.apply(
        [
            ("orchestrator/parallel/layout.py", "shard: int = 1", "    expert: int = 1\n"),
            ("orchestrator/parallel/strategies.py", "shard: int | Auto", degree),
        ]
    )
    assert "strategy.expert=1" in copy.run("describe", "fsdp_tp")
    assert planned() == before and before.endswith(b"shard 4 x tensor 2\n")
