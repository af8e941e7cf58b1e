"""Whole runs, as a user starts them."""

import json
import math
import subprocess
import sys

import pytest
import torch

import orchestrator
from orchestrator.launch import variables
from orchestrator.launch.placement import Allocation
from orchestrator.launch.protocol import Scratch, WorkerJob

from .cases import machine, plan, workers_of
from .parallel.test_equivalence import plain_model, plain_training
from .product import MODELS, PROBES, TINY, records_in

FIXED_FIELDS = {
    "case": "workload strategy executor variant phase world_size shape dtype",
    "summary": "step_ms_mean step_ms_median tokens_per_s mfu flops_per_step parameters final_loss "
    "straggler_rank",
}


def test_the_main_job_on_a_small_model(product, unforked):
    words = ("global_batch_size=8", "warmup=0", "steps=2", "lr=0.01", "peak_tflops=0.5")
    run = product.run(*TINY, "+strategy=fsdp", *words, TORCH_HUB_TOKEN="hunter2", NCCL_ALGO="Ring")
    summary, record = run.summary, run.record
    assert (record["schema"], record["replicate"], record["status"]) == (1, 0, "ok")
    for part, names in FIXED_FIELDS.items():
        assert set(names.split()) <= set(record[part])
    assert (record["case"]["world_size"], record["case"]["grad_accum"]) == (2, 2)

    loss, _, _ = plain_training("cpu", "optimizer=adamw lr=0.01")
    assert summary["final_loss"] == pytest.approx(loss, rel=1e-4)
    first = [loss for rank in record["ranks"] for loss in rank["warmup_losses"]]
    module, batch = plain_model("cpu")
    assert len(first) == 2 and sum(first) / 2 == pytest.approx(module(*batch).item(), rel=1e-4)
    seconds = max(sum(rank["step_ms"]) for rank in record["ranks"]) / 2 / 1e3
    flops = 8 * 16 * (6 * (24 * 64**2 + 256 * 64) + 12 * 2 * 64 * 16)
    assert summary["flops_per_step"] == flops
    assert summary["tokens_per_s"] == pytest.approx(8 * 16 / seconds)
    assert summary["mfu"] == pytest.approx(flops / seconds / 1e12)
    for rank in record["ranks"]:
        assert len(rank["step_ms"]) == len(rank["host_ms"]) == 2
        assert rank["peak_allocated_bytes"] is None and rank["peak_resident_bytes"] > 2**26
        assert rank["threads"] == max(1, record["environment"]["cores"] // 2)
        assert rank["compile_s"] is None and rank["construct_s"] > 0 and rank["wrap_s"] > 0

    assert record["environment"]["variables"]["NCCL_ALGO"] == "Ring"
    assert record["environment"]["versions"]["torch"] == torch.__version__
    assert "hunter2" not in json.dumps(record)
    *table, last = run.stdout.splitlines()
    assert max(map(len, table)) <= 80 and last == f"Results: {run.out}/results.jsonl"
    assert "start-up" in run.stderr
    assert json.loads((run.out / "plan.json").read_text())["cases"][0]["case"] == record["case"]


def test_the_saved_config_repeats_the_case_and_a_folder_is_never_reused(product):
    first = product.run(*PROBES, "steps=3", "checkpointing=full")
    assert "noise" not in first.stdout + first.stderr
    assert (first.out / "logs/rank0.log").read_text().count("noise on std") == 2
    again = product.run("--config-dir", str(first.out), "--config-name", "config")
    assert again.record["id"] == first.record["id"]
    assert again.summary["final_loss"] == first.summary["final_loss"]

    before = (first.out / "results.jsonl").read_bytes()
    refused = product.run(*PROBES, f"out={first.out}")
    assert refused.status == 2 and "never overwrites" in refused.stderr
    assert (first.out / "results.jsonl").read_bytes() == before


def test_a_long_compile_is_no_hang_and_the_cache_is_labelled(product):
    # The first case imports Inductor, which a slow host could not do within the limit.
    points = [{"seed": 0}, {"seed": 1, "timeout_s": 8}, {"seed": 2, "compile_timeout_s": 1}]
    (product.folder / "slow.json").write_text(json.dumps({"include": points}))
    words = (f"model.path={MODELS / 'compiled.py'}:slow", "+model=file", "executor=compile")
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(product.folder / "cache")}
    run = product.run("suite=slow.json", *words, "phase=inference", **cache)
    first, second, late = run.records
    assert second["status"] == "ok" and second["reused_workers"], second["reason"]
    first, second = first["summary"], second["summary"]
    assert second["first_step_s"] > second["compile_s"] > 1010 and second["step_ms_max"] < 1e6
    assert (first["compile_cache"], first["graphs"], first["recompiles"]) == ("cold", 1, 0)
    assert second["compile_cache"] == "warm"
    assert (late["status"], late["failed_rank"]) == ("timeout", 0) and "compiling" in late["reason"]


def test_a_cold_cache_is_an_empty_folder_for_one_case(tmp_path):
    needs = [
        workers_of(plan(f"model=gpt2 executor=compile executor.cache=cold seed={n}").case)
        for n in (0, 1)
    ]
    job = WorkerJob(needs[0], ".", Allocation.of(machine()).place(False, 1))
    added = variables.for_worker(job, 0, Scratch(tmp_path), {"TORCHINDUCTOR_CACHE_DIR": "/mine"})
    assert needs[0] != needs[1] and added["TORCHINDUCTOR_CACHE_DIR"].startswith(str(tmp_path))


def test_falling_back_to_eager_is_said(product):
    words = ("+model=file", "executor=compile", "executor.backend=aot_eager")
    paths = ",".join(f"{MODELS / 'compiled.py'}:{name}" for name in ("restless", "opaque"))
    run = product.run("-m", *words, f"model.path={paths}")
    restless, opaque = run.records
    warnings = " ".join(restless["warnings"])
    assert restless["summary"]["recompiles"] >= 7
    assert "recompile limit" in warnings and "fell into the timed steps" in warnings
    assert opaque["summary"]["graphs"] == 0 and "captured no graph" in run.stdout


def test_the_python_interface(tmp_path, capfd):
    words = ["+model=file", f"model.path={MODELS / 'compiled.py'}:diverged", "batch_size=7"]
    frame = orchestrator.run([*words, "device=cpu", f"out={tmp_path}"])
    assert capfd.readouterr() == ("", "")
    assert frame.equals(orchestrator.load(tmp_path))
    row = frame.iloc[0]
    assert row["status"] == "ok" and row["step_ms_mean"] > 0 and row["parameters"] == 20
    assert math.isnan(row["final_loss"]) and math.isnan(row["samples_per_s"])
    assert "batch_size=7 had no effect" in row["warnings"][0]
    assert any("The loss is nan" in warning for warning in row["warnings"])
    with pytest.raises(orchestrator.RequestError, match="Did you mean steps"):
        orchestrator.run(["+model=gpt2", "stpes=1"])


def test_doctor_tries_a_real_job(product):
    command = [sys.executable, "-m", "orchestrator", "doctor"]
    environ = product.environ(CUDA_VISIBLE_DEVICES="", CXX="no-such-compiler")
    done = subprocess.run(command, cwd=product.folder, env=environ, capture_output=True, text=True)
    text = " ".join(done.stdout.split())
    assert done.returncode == 0 and "2 ranks, gloo: ok" in text
    assert "executor eager precision" in text and "needs a C++ compiler" in text
    assert not list(product.folder.iterdir())


def test_layers_of_torch_itself_are_compiled_under_fsdp(product):
    model = ("+model=file", f"model.path={MODELS / 'everyday.py'}:encoder")
    run = product.run(*model, "+strategy=fsdp_compile", "executor.backend=aot_eager")
    assert run.summary["graphs"] > 0 and "3 TransformerEncoderLayer" in run.stdout
    assert not [text for text in run.record["warnings"] if "compile" in text]


@pytest.mark.parametrize(
    ("words", "folder", "count"), [((), "single", 1), (("-m", "seed=0,1"), "sweep", 2)]
)
def test_results_go_to_hydras_output_folder(product, words, folder, count):
    command = [sys.executable, "-m", "orchestrator", *PROBES, "device=cpu", "steps=2", *words]
    command += ["hydra.run.dir=single", "hydra.sweep.dir=sweep"]
    subprocess.run(command, cwd=product.folder, env=product.environ(), check=True)
    assert [path.name for path in product.folder.iterdir()] == [folder]
    assert [record["status"] for record in records_in(product.folder / folder)] == ["ok"] * count
