"""The job script, and what Slurm's variables mean. These need no Slurm."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.overrides import quoted
from orchestrator.display.text import ranges
from orchestrator.errors import RequestError
from orchestrator.launch import context
from orchestrator.plan.request import read_config, read_request
from orchestrator.runner import sbatch, slurm

STEP = {
    "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1", "SLURM_LOCALID": "3",
    "SLURM_STEP_NODELIST": "gpu[08-09]",
}  # fmt: skip


def test_the_script_of_an_array(monkeypatch):
    monkeypatch.setattr(sbatch, "uninstalled_root", lambda: None)
    monkeypatch.chdir("/")
    settings = (
        "nodes=4", "gpus_per_node=h100:8", "partition=big", "account=my lab", "time=1:30:00",
        "setup=[module load cuda,source env/bin/activate]", "python=python3", "concurrency=2",
        "srun_args=--container-image=images#pytorch:26", "sbatch_args=--mail-type=END,FAIL",
    )  # fmt: skip
    request = read_request(["model=gpt2", "launcher=slurm", *(f"launcher.{s}" for s in settings)])
    assert sbatch.script(request, Path("/runs/50%"), [0, 1, 2, 5], 6) == (
        Path(__file__).with_name("array.sbatch").read_text()
    )


@settings(max_examples=20)
@given(st.text(st.sampled_from("a '\"\\$`#;&|()*~!é"), min_size=1).filter(str.strip))
def test_the_shell_hands_a_value_on_as_one_word(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "srun").write_text(
        f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv))"
    )
    (folder / "srun").chmod(0o755)
    words = [f"launcher.{key}={quoted(text)}" for key in ("srun_args", "container", "python")]
    request = read_request(["model=gpt2", "launcher=slurm", *words])
    script = sbatch.script(request, folder / text.replace("\\", "-"), [0], 1)
    done = subprocess.run(
        ["/bin/bash", "-c", script], env={"PATH": f"{folder}:/usr/bin:/bin"}, capture_output=True
    )
    seen = json.loads(done.stdout)
    assert seen[4:7] == [text] * 3 and seen[-3] == str(folder / text.replace("\\", "-"))


def test_a_time_in_a_config_file_is_not_read_as_a_number(tmp_path):
    (tmp_path / "launcher").mkdir()
    (tmp_path / "launcher/mine.yaml").write_text("defaults: [slurm]\ntime: 1:30:00  # long\n")
    assert read_config(["model=gpt2", "launcher=mine"], [tmp_path]).launcher.time == "1:30:00"


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_name_exactly_their_numbers(numbers):
    ends = [list(map(int, part.split("-"))) for part in ranges(sorted(numbers)).split(",")]
    assert [n for pair in ends for n in range(pair[0], pair[-1] + 1)] == sorted(numbers)


def test_tasks_of_a_step_agree_on_ports_that_another_step_does_not_use():
    mine, first = context.slurm_step(STEP), context.slurm_step(STEP | {"SLURM_NODEID": "0"})
    assert (mine.host, mine.node, mine.local, mine.ports) == ("gpu08", 1, 3, first.ports)
    for change in ({"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "8"}, {"SLURM_RESTART_COUNT": "1"}):
        assert context.slurm_step(STEP | change).ports[0] != mine.ports[0]


@pytest.mark.parametrize("change", [{"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_lone_task_or_a_shell_waits_for_nobody(change):
    assert context.slurm_step(STEP | change) is None


def job_script(*words):
    request = read_request(["launcher=slurm", *words])
    parts = slurm.parts_of(request)
    return sbatch.script(request, Path("/lustre/run"), range(parts), parts)


@pytest.mark.parametrize("suite", ["preflight", "scaling"])
def test_suites_about_one_allocation_are_one_job(suite):
    assert "--array" not in job_script(f"+suite={suite}")
    assert "--array=0-1%" in job_script(f"+suite={suite}", "launcher.jobs=2")


@pytest.mark.parametrize(
    ("word", "memory"),
    [
        ("launcher.nodes=1", ["--mem=0"]),
        ("launcher.exclusive=false", []),
        ("launcher.mem=9G", ["--mem=9G"]),
        ("launcher.sbatch_args=--mem-per-gpu=9G", ["--mem-per-gpu=9G"]),
    ],
)
def test_an_exclusive_job_asks_for_all_memory_unless_told_otherwise(word, memory):
    assert [own for own in job_script("model=gpt2", word).split() if "--mem" in own] == memory


@pytest.mark.parametrize(("finished", "requeued"), [("", False), ("{}", True)])
def test_only_a_job_that_has_finished_a_case_requeues(tmp_path, finished, requeued):
    programs = {
        "srun": f'[ -z "{finished}" ] || echo {{}} >>results.jsonl\n'
        "kill -USR1 $PPID; sleep 0.2; exit 7",
        "scontrol": 'echo "$@"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = sbatch.script(read_request(["model=gpt2", "launcher=slurm"]), tmp_path, [0], 1)
    environ = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "12"}
    done = subprocess.run(["/bin/bash", "-c", script], env=environ, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "requeue 12\n" * requeued)


@pytest.mark.parametrize(
    ("words", "warned"),
    [
        (["srun_args=[--container-image=x]"], ["launcher.python", "--container-mounts"]),
        (["srun_args=[--container-image=x,--container-mounts=/a:/a,/l:/lustre]", "python=p"], []),
        (["container=[apptainer,exec,x.sif]"], ["launcher.python"]),
    ],
)
def test_a_container_without_its_python_or_the_results_is_warned_of(words, warned):
    launcher = read_config(
        ["model=gpt2", "launcher=slurm", *(f"launcher.{w}" for w in words)]
    ).launcher
    found = list(sbatch.container_warnings(launcher, Path("/lustre/run")))
    assert all(key in text for key, text in zip(warned, found, strict=True))


def test_submitits_keys_are_ours():
    keys = "tasks_per_node=8 cpus_per_task=4 gpus_per_task=1 max_num_timeout=0 exclude='n[1,2]'"
    words = ["model=gpt2", "hydra/launcher=submitit_slurm"]
    own = read_config([*words, *(f"hydra.launcher.{key}" for key in keys.split())]).launcher
    assert (own.cpus_per_node, own.gpus_per_node, own.requeue, own.wait) == (32, "8", False, True)
    assert own.sbatch_args == ("--exclude=n[1,2]",)
    more = ("+hydra.launcher.additional_parameters.no_kill=true", "launcher.sbatch_args=[--nice=1]")
    own = read_config([*words, *more, "hydra.launcher.submitit_folder=x"]).launcher
    assert own.sbatch_args == ("--no-kill", "--nice=1")
    with pytest.raises(RequestError, match="timeout_min"):
        read_config([*words, "hydra.launcher.timeout_mins=3"])
    with pytest.raises(RequestError, match="needs hydra/launcher=submitit_slurm"):
        read_config(["model=gpt2", "hydra.launcher.nodes=3"])


def test_a_comma_stays_in_its_option_and_a_program_stays_a_program():
    word = "launcher.srun_args=[--container-mounts=/tmp:/a,/tmp,--mpi=none,env,--unset=A,B=1]"
    found = read_config(["model=gpt2", "launcher=slurm", word]).launcher.srun_args
    assert found == ("--container-mounts=/tmp:/a,/tmp", "--mpi=none", "env", "--unset=A", "B=1")
