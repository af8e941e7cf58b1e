"""Many cases in one run, and what is left of a run that was cut short."""

import json
import re
import shutil

import pytest

import orchestrator
from orchestrator.config.sources import options
from orchestrator.config.suite import find_suite, read_suite

from ..parallel.test_equivalence import plain_training
from ..product import MODELS, PROBES, TINY, records_in, wait_until


def test_cases_share_workers_and_compute_what_they_would_alone(product, device):
    words = (*TINY[:2], "seq_len=16", "global_batch_size=8", "warmup=0", "steps=2", "lr=0.01")
    axes = ("strategy=single,ddp,fsdp", "checkpointing=none,full", "world_size=2", "precision=fp32")
    run = product.run("-m", *words, *axes, device=device)
    loss, _, _ = plain_training(device, "optimizer=adamw lr=0.01")
    assert run.status == 0 and [r["status"] for r in run.records] == ["skipped"] * 2 + ["ok"] * 4
    assert [r["reused_workers"] for r in run.records[2:]] == [False, True, True, True]
    for record in run.records[2:]:
        assert record["summary"]["final_loss"] == pytest.approx(loss, rel=1e-4)
    assert max(map(len, run.stdout.splitlines()[:-1])) <= 80 and "4 ok, 2 skipped" in run.stdout
    planned = json.loads((run.out / "plan.json").read_text())["cases"]
    assert [case["id"] for case in planned] == [record["id"] for record in run.records]


def test_variables_and_replicates_get_fresh_workers_interleaved(product):
    axes = ("env.NCCL_MARK=null,'a,b:True'", "seed=0,1", "replicates=2")
    run = product.run("-m", *PROBES, *axes, "steps=2")
    seen = [
        (r["replicate"], r["environment"]["variables"].get("NCCL_MARK"), r["case"]["seed"])
        for r in run.records
    ]
    forwards = [(mark, seed) for mark in (None, "a,b:True") for seed in (0, 1)]
    assert seen == [(0, *case) for case in forwards] + [(1, *case) for case in forwards[::-1]]
    assert len({record["id"] for record in run.records}) == 4
    pids = re.findall(r"process (\d+)", (run.out / "logs/rank0.log").read_text())
    assert pids[::2] == pids[1::2] and len(set(pids)) == 4 and "±95%" in run.stdout


def test_nothing_leaks_into_the_next_case(product, device):
    model = ("+model=file", f"model.path={MODELS / 'leaky.py'}:make", "steps=2")
    run = product.run("-m", *model, "seed=range(4)", device=device)
    assert run.status == 0, run.stdout
    # The third keeps its model in a global.
    assert [record["reused_workers"] for record in run.records] == [False, True, True, False]


def test_compiled_cases_are_each_really_compiled(product, device):
    words = ("executor=compile,eager", "executor.backend=aot_eager", "seq_len=8,16", "steps=2")
    run = product.run("-m", *TINY[:3], "model.layers=1", "phase=inference", *words, device=device)
    counts = [(r["summary"]["graphs"], r["summary"]["recompiles"]) for r in run.records]
    assert counts == [(None, None)] * 2 + [(1, 0)] * 2
    assert [record["reused_workers"] for record in run.records] == [False, True, True, True]


def test_after_kill_9_nothing_is_left_and_resume_records_each_case_once(
    product, unforked, tmp_path
):
    model = shutil.copy(MODELS / "probes.py", tmp_path / "mine.py")
    (tmp_path / "tmp").mkdir()
    seeds = {"1": {"rank": 0, "action": "raise"}, "2": {"rank": 0, "action": "wait", "file": "no"}}
    words = ("-m", "+model=file", "model.path=mine.py", "steps=2", "seed=range(4)")

    def kill(process):
        process.kill()
        product.finish(process)
        wait_until(lambda: not product.processes())

    process = product.start(*words)
    out = process.out
    wait_until((out / "request.json").exists)
    kill(process)
    process = product.start("resume", out=out, probe={"seeds": seeds}, TMPDIR=str(tmp_path / "tmp"))
    log = out / "logs/rank0.log"
    wait_until(lambda: log.exists() and "waiting" in log.read_text())
    kill(process)
    assert not list(tmp_path.glob("tmp/orchestrator-*"))
    done, failed = records_in(out)
    with (out / "results.jsonl").open("a") as journal:
        journal.write('{"schema": 1, "id": "to')
    assert len(product.resume(out, "dry_run=true").stdout.splitlines()) == 2
    asked = (out / "request.json").read_text()
    refused = product.resume(out, "--retry", "launcher=slurm", PATH="")
    assert refused.status == 2 and "needs sbatch" in refused.stderr
    assert (records_in(out), (out / "request.json").read_text()) == ([done, failed], asked)

    with model.open("a") as file:
        file.write("# An edit.\n")
    # From another directory than the one that model.path is relative to.
    with pytest.warns(UserWarning, match="The code of mine.py or of orchestrator has changed"):
        frame = orchestrator.resume(out, retry=["error"])
    assert list(frame["seed"]) == [0, 1, 2, 3] and set(frame["status"]) == {"ok"}
    assert len(records_in(out)) == 4 and records_in(out)[0] == done
    assert json.loads((out / "retried.jsonl").read_text()) == failed
    assert "has changed" in frame["warnings"][3][-1]


def test_the_smoke_suite_names_every_option():
    points = read_suite(find_suite("smoke", [])).points({})
    defaults = {"strategy": "single", "executor": "eager", "precision": "auto"}
    for group in ("model", "op", "collective", *defaults):
        named = {point.get(group, defaults.get(group)) for point in points}
        assert named - {None} == options(group, []).keys()


def test_the_smoke_suite(product, device):
    suite = "smoke"
    if device == "cpu":
        # Other tests run every operator, Transformers and most layouts, which take minutes here.
        points = [
            {key: value.strip("'") for key, value in point.items()}
            for point in read_suite(find_suite(suite, [])).points({})
            if point.get("op", "file") == "file"
            and point.get("model") != "hf"
            and point.get("strategy") in (None, "ddp", "fsdp1")
        ]
        suite = "part.yaml"
        (product.folder / suite).write_text(
            json.dumps({"include": points}).replace('"[', "[").replace(']"', "]")
        )
    run = product.run(f"+suite={suite}", "executor.backend=aot_eager", device=device)
    assert run.status == 0 and len(run.records) > 50, run.stdout + run.stderr
    skips = [record["reason"] for record in run.records if record["status"] != "ok"]
    assert [reason for reason in skips if not re.search("nstall|GPU", reason)] == []
    checked = [r for r in run.records if r["case"]["checked"] and r["status"] == "ok"]
    assert checked and all(record["check"]["against"] == "eager" for record in checked)
    before = (run.out / "results.jsonl").read_text()
    again = product.resume(run.out)
    assert (again.status, again.stdout) == (0, run.stdout)
    assert (run.out / "results.jsonl").read_text() == before


def test_four_runs_at_once_keep_apart_and_one_folder_has_one_winner(product):
    words = (*PROBES, "+strategy=ddp", "world_size=1", "steps=2")
    outs = ["null", "null", "null", "one", "one"]
    started = [product.start(*words, f"out={out}", f"seed={n}") for n, out in enumerate(outs)]
    assert sorted(product.finish(process).status for process in started) == [0, 0, 0, 0, 2]
    folders = [*(product.folder / "runs").iterdir(), product.folder / "one"]
    seeds = sorted(orchestrator.load(folder)["seed"].item() for folder in folders)
    assert seeds in ([0, 1, 2, 3], [0, 1, 2, 4])
