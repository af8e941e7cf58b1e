"""Jobs on a real Slurm."""

import json
import shlex
import sys

import pytest

from orchestrator.launch.context import expand_hosts

from ..parallel.test_equivalence import plain_training
from ..product import PROBES, ROOT, TINY, records_in, wait_until
from ..settings.test_secrets import TRAIN, all_text, seen

pytestmark = pytest.mark.xdist_group("slurm")
SUBMIT = ("launcher=slurm", "launcher.time=10:00")
TRAINING = (*TINY, "+strategy=fsdp", "warmup=0", "steps=2", "lr=0.01", "global_batch_size=8")
# The case with seed=1 waits for a file.
GATED = {"seeds": {"1": {"rank": 0, "action": "wait", "file": "open"}}}


def wait_at_gate(out):
    wait_until(lambda: any("waiting" in log.read_text() for log in out.glob("logs/**/rank0.log")))


def test_a_two_node_fsdp_job_in_which_text_stays_text(slurm, product):
    odd = """a b'c"d$(touch x)`touch x`#%j\\ é"""
    out = product.folder / odd.replace("\\", "")
    setup = "launcher.setup=export TORCH_MARK=${SLURM_JOB_NAME:-none}"
    words = (f"launcher.job_name={odd}", setup, f"launcher.container=[env,NCCL_MARK={odd}]")
    run = product.run(*TRAINING, *SUBMIT, "launcher.nodes=2", "launcher.wait=true", *words, out=out)
    loss, _, _ = plain_training("cpu", "optimizer=adamw lr=0.01")
    assert run.summary["final_loss"] == pytest.approx(loss, rel=1e-4)
    environment = run.record["environment"]
    assert (environment["topology"]["nodes"], len(run.record["ranks"])) == (2, 2)
    assert environment["variables"]["TORCH_MARK"] == environment["variables"]["NCCL_MARK"] == odd
    assert "over 2 nodes" in " ".join(run.stdout.split()) and not list(product.folder.rglob("x"))
    assert len(list(out.glob("logs/slurm-*.out"))) == 1 and (out / "logs/rank1.log").exists()


def test_an_array_keeps_to_its_limit_and_gives_one_file(slurm, product):
    words = ("-m", *PROBES, "seed=0,1,2", "steps=2", *SUBMIT, "launcher.exclusive=false")
    run = product.run(*words, "launcher.jobs=2", "launcher.concurrency=1", probe=GATED)
    assert run.status == 0 and "an array of 2" in run.stderr
    wait_at_gate(run.out)
    refused = product.resume(run.out)
    assert refused.status == 2 and "still working" in refused.stderr
    # The second job has started, so under a limit of one the first has ended.
    assert sorted(r["case"]["seed"] for r in records_in(run.out)) == [0, 2]
    (product.folder / "open").touch()
    slurm.drain()
    assert sorted((r["case"]["seed"], r["status"]) for r in records_in(run.out)) == [
        (seed, "ok") for seed in range(3)
    ]
    assert not list(run.out.glob("shards/*.jsonl"))
    report = product.resume(run.out)
    assert report.status == 0 and "3 results: 3 ok" in report.stdout and not slurm.queue()


def test_a_cancelled_job_is_resumed(slurm, product):
    words = ("-m", *PROBES, "seed=0,1,2", "steps=2", *SUBMIT, "launcher.jobs=1")
    waiting = product.start(*words, "launcher.wait=true", probe=GATED)
    wait_at_gate(waiting.out)
    slurm.call("scancel", json.loads((waiting.out / "slurm.json").read_text())["id"])
    run = product.finish(waiting)
    assert run.status == 1 and "ended before the run did" in run.stderr
    (first,) = records_in(run.out)
    assert product.resume(run.out).status == 0
    assert records_in(run.out)[0] == first
    assert [(r["case"]["seed"], r["status"]) for r in records_in(run.out)] == [
        (seed, "ok") for seed in range(3)
    ]


def test_a_preempted_script_of_the_users_own_goes_on(slurm, product):
    """The example script, with one task for each rank."""
    words = ("-m", *PROBES, "+strategy=ddp", "seed=0,1", "steps=2", "device=cpu")
    example = (ROOT / "scripts/slurm-task-per-gpu.sbatch").read_text().splitlines()
    script = [line for line in example if "--gpus" not in line and "--cpus" not in line]
    script = "\n".join(script).replace(" python ", f" {shlex.quote(sys.executable)} ")
    (product.folder / "job").write_text(script + "\n")
    sizes = ("--nodes=1", "--ntasks-per-node=2")
    environ = product.environ(GATED)
    job = slurm.call(
        "sbatch", "--parsable", *sizes, "job", *words, environ=environ, cwd=product.folder
    )
    wait_until(lambda: list(product.folder.glob("runs/*/results.jsonl")))
    (out,) = product.folder.glob("runs/*")
    wait_at_gate(out)
    slurm.call("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    assert len(records_in(out)) == 1
    (product.folder / "open").touch()
    slurm.drain()
    assert "Restarts=1" in slurm.call("scontrol", "show", "job", job)
    assert list(product.folder.glob("runs/*")) == [out]
    assert [(r["case"]["seed"], r["status"], len(r["ranks"])) for r in records_in(out)] == [
        (0, "ok", 2),
        (1, "ok", 2),
    ]


def test_secrets_reach_a_job_that_exports_nothing_else_and_no_file(slurm, product):
    (product.folder / "train.py").write_text(TRAIN)
    arguments = "script_args=[--token,letmein,${secret:PLAIN}]"
    setup = "launcher.setup=export NCCL_LOGIN=https://me:hunter2@host"
    words = ("script=train.py", arguments, "steps=2", *SUBMIT, setup, "launcher.wait=true")
    kept = ",".join(slurm.variables)
    run = product.run(*words, f"launcher.sbatch_args=['--export={kept}']", PLAIN="open $esame")
    assert run.status == 0, run.stderr
    assert seen(product.folder) == [
        ["--token", "letmein", "open $esame", "https://me:hunter2@host"]
    ]
    stored = all_text(run.out) + run.stdout + run.stderr
    assert [own for own in ("letmein", "$esame", "hunter2") if own in stored] == []


def test_what_slurm_refuses_leaves_no_folder(slurm, product):
    run = product.run(*TINY, *SUBMIT, "launcher.partition=nowhere")
    assert run.status == 2 and "nowhere" in run.stderr and not run.out.exists()


@pytest.mark.parametrize("hosts", ["a", "gpu[07-09,12],b1", "r[1-2]n[003,5-6]", "x-1,y[1-2]"])
def test_host_lists_are_read_as_slurm_reads_them(slurm, hosts):
    assert expand_hosts(hosts) == slurm.call("scontrol", "show", "hostnames", hosts).split()
