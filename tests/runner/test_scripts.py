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
from orchestrator.launch import context
from orchestrator.plan.request import read_config, read_request
from orchestrator.runner import sbatch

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
        ["/bin/bash", "-c", script], env={"PATH": str(folder)}, capture_output=True
    )
    seen = json.loads(done.stdout)
    assert seen[3:6] == [text] * 3 and seen[-3] == str(folder / text.replace("\\", "-"))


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


@pytest.mark.parametrize(
    "change",
    [{"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_ID": "4294967290"}, {"SLURM_PTY_PORT": "1"}],
)
def test_a_lone_task_or_a_shell_waits_for_nobody(change):
    assert context.slurm_step(STEP | change) is None
