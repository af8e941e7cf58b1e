"""Slurm as sites run it: shells, CPU binding, SBATCH_ variables, GPUs and time limits."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ..product import PROBES, ROOT, records_in, wait_until
from .test_jobs import GATED, SUBMIT, wait_at_gate

pytestmark = pytest.mark.xdist_group("slurm")
QUICK = (*PROBES, "+strategy=ddp", "steps=2")


def orchestrator(*words):
    return shlex.join([sys.executable, "-m", "orchestrator", *QUICK, *words])


def in_shell(product, launcher, *lines):
    """Types `lines` into the interactive shell that `launcher` gives, on a real terminal."""
    outer, inner = pty.openpty()
    (product.folder / "typed").write_text("\n".join(lines))
    with subprocess.Popen(
        launcher,
        stdin=inner,
        stdout=inner,
        stderr=inner,
        cwd=product.folder,
        env=product.environ(SHELL="/bin/sh"),
        preexec_fn=lambda: os.login_tty(inner),
    ) as shell:
        os.write(outer, b". ./typed >shell.log 2>&1; exit\n")
        shell.wait(300)
    os.close(outer), os.close(inner)
    return (product.folder / "shell.log").read_text()


def codes(record):
    return {own["code"] for own in record["warning_codes"]}


def cores(record):
    return [node["cores"] for node in record["environment"]["nodes"]]


def job_of(slurm, out):
    return slurm.call("scontrol", "show", "job", json.loads((out / "slurm.json").read_text())["id"])


def test_from_sallocs_shell_srun_is_one_run_and_a_lone_command_warns(slurm, product):
    log = in_shell(
        product,
        ["salloc", "--nodes=2", "--exclusive"],
        'echo "pty $SLURM_PTY_PORT"',
        f"srun --cpu-bind=none {orchestrator('device=cpu')}",
        orchestrator("device=cpu", "out=lone"),
    )
    assert log.split()[1].isdigit() and log.count("Results: runs/") == 1, log
    (out,) = product.folder.glob("runs/*")
    ((both,), (lone,)) = records_in(out), records_in(product.folder / "lone")
    assert (both["environment"]["topology"]["nodes"], len(both["ranks"])) == (2, 2)
    assert "fewer_nodes" in codes(lone) - codes(both)
    assert "The job has 2 nodes, and the run uses 1." in log


def test_a_job_from_a_bound_shell_gets_all_nodes_cpus_and_memory(slurm, product):
    words = (*SUBMIT, "launcher.nodes=2", "launcher.partition=usual", "device=cpu", "out=job")
    log = in_shell(
        product,
        ["srun", "--pty", "--ntasks=2", "--cpu-bind=cores", "/bin/sh"],
        "nproc; export SBATCH_PARTITION=urgent SBATCH_TIMELIMIT=3 SBATCH_ARRAY_INX=0-3",
        # As in a notebook, it has no terminal itself.
        f"env -u OMP_NUM_THREADS nproc; setsid --wait {orchestrator(*words)}",
    )
    assert log.split()[1] == "1", log
    shown = job_of(slurm, product.folder / "job")
    assert "Partition=usual" in shown and "TimeLimit=00:10:00" in shown and "ArrayTask" not in shown
    slurm.drain()
    (record,) = records_in(product.folder / "job")
    assert (record["status"], cores(record)) == ("ok", [2, 2]) and "fewer_cpus" not in codes(record)
    assert "mem=8000M" in job_of(slurm, product.folder / "job")


def test_fewer_cpus_and_gpus_than_the_job_has_are_in_the_record(slurm, product):
    words = (*SUBMIT, "launcher.nodes=2", "launcher.gpus_per_node=2", "launcher.wait=true")
    run = product.run(*QUICK, *words, "launcher.srun_args=--cpu-bind=map_cpu:0", device=None)
    assert cores(run.record) == [1, 1] and {"fewer_cpus", "fewer_gpus"} <= codes(run.record)
    assert run.record["environment"]["nodes"][1]["variables"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "the job's GPUs: 0 of 2 on" in " ".join(run.stdout.split())


@pytest.mark.parametrize(("binding", "isolated"), [((), True), (("--gpu-bind=none",), False)])
def test_tasks_that_cannot_see_each_others_gpus_are_warned(slurm, product, binding, isolated):
    path = f"{Path(__file__).with_name('fake_gpus')}:{ROOT}"
    srun = ("srun", "--nodes=1", "--ntasks=2", "--gpus-per-task=1", *binding)
    run = product.run(*QUICK, device="cuda", wrapper=srun, PYTHONPATH=path)
    assert ("isolated_gpus" in codes(run.record)) == ("--gpu-bind=none" in run.stderr) == isolated
    assert not run.record["shared_device"]


def test_near_its_time_limit_a_job_requeues_itself_and_goes_on(slurm, product):
    run = product.run("-m", *QUICK, "seed=0,1,2", *SUBMIT, "launcher.jobs=1", probe=GATED)
    wait_at_gate(run.out)
    (first,) = records_in(run.out)
    job = json.loads((run.out / "slurm.json").read_text())["id"]
    slurm.call("scontrol", "update", f"JobId={job}", "EndTime=now+60")
    wait_until(lambda: "Restarts=1" in job_of(slurm, run.out))
    wait_until(lambda: not product.processes())
    (product.folder / "open").touch()
    slurm.drain()
    assert "JobState=COMPLETED" in job_of(slurm, run.out) and records_in(run.out)[0] == first
    outcomes = [(record["case"]["seed"], record["status"]) for record in records_in(run.out)]
    assert outcomes == [(seed, "ok") for seed in range(3)]


def test_submitits_keys_submit_a_scaling_suite_as_one_job(slurm, product):
    keys = ("nodes=2", "timeout_min=9", "mem_gb=3", "additional_parameters.comment=mine")
    words = ("hydra/launcher=submitit_slurm", *(f"hydra.launcher.{key}" for key in keys))
    small = ("model=gpt2-tiny", "model.vocab_size=256", "seq_len=16", "steps=2", "world_size=1,2")
    # Pyxis' --container-mounts has such a comma too.
    exported = "hydra.launcher.srun_args=[--export=ALL,NCCL_MARK=1]"
    run = product.run("+suite=scaling", *small, *words, exported)
    assert run.status == 0 and "array" not in run.stderr, run.stdout + run.stderr
    shown = job_of(slurm, run.out)
    assert all(part in shown for part in ("TimeLimit=00:09:00", "mem=6G", "Comment=mine"))
    assert {record["environment"]["topology"]["nodes"] for record in run.records} == {1, 2}
    assert {record["environment"]["variables"]["NCCL_MARK"] for record in run.records} == {"1"}


def test_a_script_is_submitted_to_two_nodes(slurm, product):
    script = f"script={ROOT / 'tests/scripts/sleepy.py'}"
    words = (script, "script_args=--wrap ddp --slow-rank 1 --load 150", "steps=4")
    run = product.run(*words, "launcher=slurm", "launcher.nodes=2", "launcher.time=10:00")
    slurm.drain()
    (record,) = records_in(run.out)
    assert (record["environment"]["topology"]["nodes"], len(record["ranks"])) == (2, 2)
    assert (record["summary"]["straggler_rank"], record["summary"]["straggler_cause"]) == (
        1,
        "input",
    )
