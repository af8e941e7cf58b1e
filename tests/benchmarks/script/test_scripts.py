"""Unmodified training scripts under torchrun."""

import json
import shutil
import subprocess
import sys

import pytest

import orchestrator
from orchestrator.plan.request import read_config, read_request

from ...launch.test_nodes import by_hand, torchrun
from ...product import ROOT, records_in
from ...stored import codes_of, command

SLEEPY, FRAMEWORKS, UNUSUAL = (
    ROOT / f"tests/scripts/{name}.py" for name in ("sleepy", "frameworks", "unusual")
)


def sweep(product, points, *words, **options):
    """A record for each point, which is a command line or settings."""
    points = [{"script_args": own} if isinstance(own, str) else own for own in points]
    (product.folder / "suite.json").write_text(json.dumps({"include": points}))
    run = product.run("suite=suite.json", f"script={SLEEPY}", *words, **options)
    assert len(run.records) == len(points), run.stdout + run.stderr
    return run, run.records


@pytest.mark.alone
def test_known_sleeps_are_found_in_their_parts(product):
    # Long, since each part also has about a millisecond of real work, and more on a busy core.
    sleeps = "--forward 70 --backward 90 --optimizer 110 --other 80"
    points = [f"--load 200 {sleeps}", f"--load 450 --workers 1 --accumulate 2 {sleeps}"]
    _, (plain, prefetched) = sweep(product, points, "warmup=3", "steps=6")
    # A worker delivers two batches in 900 ms, and 510 ms of that overlap with the rest of the step.
    known = ((200, 70, 90, 110, 80), (390, 140, 180, 110, 80))
    for record, expected in zip((plain, prefetched), known, strict=True):
        (rank,) = record["ranks"]
        parts = ("forward", "backward", "optimizer", "other")
        for name, ms in zip(
            ["data_wait_ms", *(f"step_{p}_ms" for p in parts)], expected, strict=True
        ):
            assert sorted(rank[name])[3] == pytest.approx(ms, rel=0.05, abs=2), name
        assert record["summary"]["bound_by"] == "input"


def test_stragglers_and_their_causes(product):
    causes = {"input": "--load", "compute": "--forward", "host": "--other"}
    points = [
        f"--wrap {wrap} --slow-rank 1 {flag} 150"
        for wrap, flag in zip(("ddp", "fsdp", "ddp"), causes.values(), strict=True)
    ]
    run, records = sweep(product, points, "world_size=2", "steps=6")
    for record, cause in zip(records, causes, strict=True):
        summary = record["summary"]
        assert (summary["straggler_rank"], summary["straggler_cause"]) == (1, cause)
        assert f"Held up by rank 1: {cause}." in " ".join(run.stdout.split())
        step_s = summary["step_ms_mean"] / 1e3
        assert summary["tokens_per_s"] * step_s == pytest.approx(2 * 12)
        assert (summary["padding_share"], summary["flops_per_step"]) == (0.25, 2 * 6 * 16 * 32)


def test_pauses_scaling_compilation_and_a_leak(product, capsys):
    points = [
        {"script_args": "--wrap ddp --evaluate 5 --save 8", "world_size": 2},
        "--scaler --accumulate 3",
        {"script_args": "--wrap compile", "profile": True},
        {"script_args": "--leak 8 --other 30 --steps 14", "steps": "all", "tokens_per_step": 7},
    ]
    run, (paused, scaled, compiled, leaking) = sweep(product, points)
    assert run.status == 0
    pauses = paused["summary"]["pauses"]
    assert {kind: own["count"] for kind, own in pauses.items()} == {
        "evaluation": 1,
        "checkpoint": 1,
    }
    assert pauses["checkpoint"]["seconds"] > 0.9 and pauses["evaluation"]["seconds"] > 0.4
    assert [len(rank["step_ms"]) for rank in paused["ranks"]] == [8, 8]
    assert scaled["ranks"][0]["tokens_per_step"] == 36 and "optimizer_skipped" in codes_of(scaled)
    counts = [compiled["summary"][name] for name in ("graphs", "graph_breaks", "recompiles")]
    assert counts == [1, 0, 0] and compiled["summary"]["flops_per_step"] == 6 * 16 * 32
    assert (run.out / compiled["ranks"][0]["profile"]["merged_trace"]).exists()
    assert leaking["summary"]["memory_growth_bytes"] == pytest.approx(2**23, rel=0.2)
    assert "memory_grows" in codes_of(leaking) and leaking["summary"]["bound_by"] == "host"
    assert (len(leaking["ranks"][0]["step_ms"]), leaking["ranks"][0]["tokens_per_step"]) == (11, 7)
    log = (run.out / "logs/rank0.log").read_text()
    assert log.count("cleaned up") == 4 and log.count("step 14:") == 2

    samples = orchestrator.load(run.out, "samples")
    parts = samples.filter(regex="wait_ms|step_.*_ms").sum(axis=1)
    assert list(parts) == pytest.approx(list(samples["step_ms"]))
    for words in (("report", run.out), ("compare", run.out, run.out), ("resume", run.out)):
        assert command(capsys, *words).status == 0
    assert "Bound by the host." in (run.out / "report.html").read_text()


def test_a_script_that_fails_says_why(product):
    (product.folder / "idle.py").write_text("import torch\ntorch.nn.Linear(1, 1)(torch.ones(1))")
    (product.folder / "plain.py").write_text("print(1)")
    expected = {
        "--fail 5": "failed in timed step 3, at sleepy.py:",
        "--steps 3": "ended after 3 steps, and the first one and warmup=2",
        "--oops": "exited with status 2: sleepy.py: error: unrecognized arguments: --oops",
    }
    points = [*expected, {"script": "idle.py"}, {"script": "plain"}, "--steps 5"]
    points += [{"script_args": "--wrap ddp --hang 5", "world_size": 2, "timeout_s": 15}]
    points = [
        {"script": str(SLEEPY)} | ({"script_args": p} if isinstance(p, str) else p) for p in points
    ]
    (product.folder / "suite.json").write_text(json.dumps({"include": points}))
    *failed, short, hung = product.run("suite=suite.json").records
    causes = (*expected.values(), "idle.py ended without a training step", "plain ended without")
    for record, cause in zip(failed, causes, strict=True):
        assert record["status"] == "error" and cause in record["reason"]
    assert (short["status"], len(short["ranks"][0]["step_ms"])) == ("ok", 2)
    assert "ended_early" in codes_of(short)
    assert (hung["status"], hung["failed_rank"]) == ("timeout", 1) and "in train" in hung["reason"]


def test_a_module_on_two_nodes_imports_torch_itself(product, unforked):
    shutil.copy(SLEEPY, product.folder / "train.py")
    words = ("script=train", "script_args=[--wrap,ddp]", *by_hand())
    nodes = [product.start(*words, out=product.folder / "run") for _ in range(2)]
    assert [run.status for run in map(product.finish, nodes)] == [0, 0]
    (record,) = records_in(nodes[0].out)
    assert [len(rank["step_ms"]) for rank in record["ranks"]] == [10, 10]
    log = (nodes[0].out / "logs/rank1.log").read_text()
    assert "torch was imported before the script: False" in log


@pytest.mark.parametrize(
    ("framework", "steps"), [("trainer", "3"), ("accelerate", "all"), ("lightning", "3")]
)
def test_frameworks_have_the_same_losses_as_by_themselves(product, framework, steps):
    alone = [sys.executable, *torchrun("--nproc-per-node=2"), FRAMEWORKS, framework, "alone"]
    subprocess.run(alone, cwd=product.folder, env=product.environ(), check=True, timeout=300)
    words = (f"script={FRAMEWORKS}", f"script_args=[{framework},measured]", f"steps={steps}")
    run = product.run(*words, "world_size=2", "warmup=1")
    assert run.status == 0, run.stdout
    for rank in run.record["ranks"]:
        own, measured = (
            (product.folder / f"{name}{rank['rank']}").read_text().split()
            for name in ("alone", "measured")
        )
        assert len(own) == 12 and measured == own[: 12 if steps == "all" else 10]
        assert len(rank["data_wait_ms"]) == (4 if steps == "all" else 3)
        assert (rank["samples_per_step"], rank["tokens_per_step"]) == (4, 24)
        assert rank["flops_per_step"] == 32 * (6 * (12 * 16**2 + 32 * 16) + 12 * 16 * 8)


def test_less_usual_ways_to_train(product):
    ways = ("async", "manual", "tensor", "join")
    run = product.run(
        "-m", f"script={UNUSUAL}", f"script_args={','.join(ways)}", "world_size=2", "steps=5"
    )
    *slowed, tensor, join = run.records
    for record in slowed:
        assert (record["summary"]["straggler_rank"], record["summary"]["straggler_cause"]) == (
            1,
            "compute",
        )
    assert [record["summary"]["flops_per_step"] for record in (*slowed, tensor)] == [256, 256, 128]
    assert "with steps=all" in join["reason"]
    assert "saved at exit" in (run.out / "logs/rank0.log").read_text()


def test_paired_finds_the_slower_arguments(product):
    words = (f"script={SLEEPY}", "script_args=--load 20", "new.script_args=--load 200", "steps=3")
    run = product.run("paired", *words)
    assert run.status == 1 and "script_args" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(
    "texts",
    [["1e3", "007", "1_000", "True", "1.10", "null", "a=b c"], ["[1,2]", "[3e0,4]"]],
)
def test_vars_reach_the_script_as_they_were_typed(texts):
    words = [f"script={SLEEPY}", "script_args=[${vars.x},--x=${vars.x}]"]
    expected = [(text, f"--x={text}") for text in texts]
    points = read_request([*words, f"vars.x={','.join(texts)}"], multirun=True).points
    assert [point.config.script_args for point in points] == expected
    assert [read_config(point.arguments).script_args for point in points] == expected


def test_arguments_stay_text_and_can_be_swept():
    words = [f"script={SLEEPY}", "script_args=[--lr,3e-4,--batch=${vars.batch},'a, b',007]"]
    points = read_request([*words, "vars.batch=8,16"], multirun=True).points
    assert [point.config.script_args for point in points] == [
        ("--lr", "3e-4", f"--batch={batch}", "a, b", "007") for batch in (8, 16)
    ]
    points = read_request([words[0], "script_args=[-a,1],[-b]"], multirun=True).points
    assert [point.config.script_args for point in points] == [("-a", "1"), ("-b",)]
    assert read_config([words[0], "script_args=-a 'b c'"]).script_args == ("-a", "b c")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["script=trian.py"], "Cannot read trian.py"),
        (["script=train", "strategy=fsdp"], "strategy does not apply to a script"),
        (["script=train", "batch_size=2"], "only for models"),
        (["script=train", "profile=true", "steps=all"], "needs steps after"),
        (["script_args=[-a]"], "Choose a workload"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(orchestrator.RequestError, match=message):
        read_request(words)


@pytest.mark.parametrize("words", [["--help"], ["--cfg", "job"], ["dry_run=true"]])
def test_a_script_can_be_looked_at(capsys, words):
    said = command(capsys, f"script={SLEEPY}", "script_args=[--load,5]", *words)
    assert said.status == 0 and "script_args" in said.out
