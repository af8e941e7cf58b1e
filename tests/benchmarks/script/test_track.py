"""`orchestrator.track` inside a job that the user launches, and what it is built on."""

import itertools
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator.benchmarks.registry import cases_of
from orchestrator.benchmarks.script import batches
from orchestrator.benchmarks.script.merge import RankLog, merged
from orchestrator.benchmarks.script.timeline import LoopPart, Sampler, StepRow, Timeline
from orchestrator.results import journal
from orchestrator.results.records import RankResult

from ...launch.test_nodes import torchrun
from ...product import records_in, wait_until
from ...stored import CPU_RUN, codes_of, lines_of
from .test_scripts import SLEEPY, UNUSUAL


def train(steps, device="cpu", compiled=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(x):
        return model(x).square().mean()

    loss_of = torch.compile(loss_of, backend="eager", fullgraph=True) if compiled else loss_of
    for _ in range(steps):
        (loss := loss_of(torch.ones(3, 4, device=device))).backward()
        optimizer.step()
    return loss.item()


def test_two_ranks_give_one_record_and_a_killed_job_keeps_its_steps(product):
    def job(*words):
        command = [sys.executable, *torchrun("--nproc-per-node=2"), SLEEPY, "--track", "out"]
        words += ("--wrap", "ddp", "--slow-rank", "1", "--load", "100")
        options = {"cwd": product.folder, "env": product.environ(), "stdout": subprocess.DEVNULL}
        return subprocess.Popen([*command, *words], **options)

    assert job("--steps", "9").wait(300) == 0
    (whole,) = records_in(out := product.folder / "out")
    assert [len(rank["step_ms"]) for rank in whole["ranks"]] == [6, 6]
    assert (whole["summary"]["straggler_rank"], whole["summary"]["straggler_cause"]) == (1, "input")
    endless = job()
    wait_until(lambda: len(records_in(out)) == 2)
    for process in product.processes():
        process.kill()
    endless.wait()
    wait_until(lambda: not product.processes())
    first, killed = records_in(out)
    assert first == whole and killed["summary"]["step_ms_mean"] >= 100
    assert "unfinished" in set(codes_of(killed)) - set(codes_of(whole))


def test_ranks_that_the_job_spawns_itself(product):
    options = {"cwd": product.folder, "env": product.environ(), "timeout": 300, "check": True}
    subprocess.run([sys.executable, UNUSUAL, "spawn"], **options)
    wait_until(lambda: not product.processes())
    (record,) = records_in(product.folder / "out")
    assert (len(record["ranks"]), record["summary"]["straggler_rank"]) == (2, 1)


def test_an_exception_passes_and_secrets_stay_out(tmp_path, monkeypatch, device):
    secrets = ["--hub_token", "hf_1", "--api-key=hf_2", "--data", "https://me:hf_3@host/x"]
    monkeypatch.setattr(sys, "argv", ["train.py", *secrets, "--pad_token", "5"])
    call = torch.nn.Module.__call__
    with orchestrator.track(tmp_path, warmup=1):
        loss = train(7, device)
    with pytest.raises(KeyboardInterrupt), orchestrator.track(tmp_path, warmup=1):
        train(5, device)
        raise KeyboardInterrupt
    assert loss == train(7, device) and torch.nn.Module.__call__ is call
    whole, interrupted = records_in(tmp_path)
    assert [(r["replicate"], r["case"]["device"]) for r in (whole, interrupted)] == [
        (0, device),
        (1, device),
    ]
    assert device == "cuda" or len(interrupted["ranks"][0]["step_ms"]) == 3
    assert len(whole["ranks"][0]["step_ms"]) == 5 and "unfinished" in codes_of(interrupted)
    assert whole["summary"]["tokens_per_s"] is whole["summary"]["data_wait_ms"] is None
    arguments = whole["case"]["workload_args"]["args"]
    assert "hf_" not in str(arguments) and arguments[-2:] == ["--pad_token", "5"]


def test_the_verdict_of_several_launches_names_the_one_it_is_from(tmp_path):
    for launches in (1, 2):
        with orchestrator.track(tmp_path, warmup=1):
            train(5, "cpu")
        (case,) = cases = cases_of(journal.read(tmp_path))
        text = " ".join(" ".join(case.kind.table(cases, None)).split())
        assert (", first launch: Bound by" in text) == (launches == 2)


def test_a_removed_folder_is_made_again_and_a_taken_one_gets_the_record_printed(tmp_path, capsys):
    out = tmp_path / "run"
    with orchestrator.track(out, warmup=1):
        train(5, "cpu")
        shutil.rmtree(out)
    assert len(records_in(out)[0]["ranks"][0]["step_ms"]) == 3
    with pytest.warns(RuntimeWarning, match="printed instead"), orchestrator.track(out, warmup=1):
        train(6, "cpu")
        shutil.rmtree(out)
        shutil.copytree(CPU_RUN, out)
    assert len(json.loads(capsys.readouterr().out)["ranks"][0]["step_ms"]) == 4
    assert lines_of(out) == lines_of(CPU_RUN)


def test_a_compiled_function_stays_one_graph(tmp_path):
    with orchestrator.track(tmp_path, warmup=1):
        train(5, compiled=True)
    (record,) = records_in(tmp_path)
    assert record["summary"]["forward_ms"] is None and record["summary"]["backward_ms"] > 0


@pytest.mark.parametrize("fault", ["folder", "hook", "no step"])
def test_a_fault_in_the_measuring_never_ends_the_training(tmp_path, monkeypatch, fault):
    if fault == "folder":
        (tmp_path / "results.jsonl").touch()
    if fault == "hook":
        monkeypatch.setattr(batches, "count_inputs", None)
    steps = 2 if fault == "no step" else 20
    with pytest.warns(RuntimeWarning, match="orchestrator.track"), orchestrator.track(tmp_path):
        loss = train(steps)
    assert loss == train(steps)


@settings(max_examples=10)
@given(st.integers(2_000, 30_000), st.sampled_from([2, 64, 100]))
def test_a_long_run_keeps_a_fair_sample_and_every_pause(steps, period):
    sampler, other = Sampler(1000), Sampler(1000)
    for number in range(1, steps + 1):
        saves = int(number % 500 == 1)
        ms = 1000.0 * saves + (3.0 if number % period == 0 else 1.0)
        sampler.add(StepRow(number, [ms, 0, 0, 0, 0, 0], saves=saves))
        other.add(StepRow(number, [ms, 0, 0, 0, 0, 0]))
    assert 400 < len(sampler.log.rows) <= 1000
    _, rank = merged([RankLog(RankResult(rank=0), own.log, [], []) for own in (sampler, other)])
    assert sum(rank.step_ms) / len(rank.step_ms) == pytest.approx(1 + 2 / period, rel=0.1)
    pause = rank.pauses["checkpoint"]
    assert pause["count"] == -(-steps // 500) == pytest.approx(pause["seconds"], rel=0.01)


@pytest.mark.parametrize(
    ("kernel_ms", "waits_in", "starved_ms"),
    [(0.1, None, 15.0), (20.0, None, 0.0), (20.0, LoopPart.FORWARD, 0.0)],
)
def test_a_device_that_keeps_up_with_the_host_is_starved(
    monkeypatch, kernel_ms, waits_in, starved_ms
):
    class Device:
        """A kernel starts when it is queued, or when the last one ends."""

        host_ms = done_ms = 0.0

        def mark(self):
            return max(self.done_ms, self.host_ms)

        def launch(self):
            self.done_ms = self.mark() + kernel_ms

        def passed(self, mark):
            return mark <= self.host_ms

        def between_ms(self, start, end):
            return end - start

    device, rows = Device(), []
    monkeypatch.setattr("time.perf_counter_ns", lambda: device.host_ms * 1e6)
    timeline = Timeline(device, LoopPart.FORWARD)
    for part, then in itertools.pairwise(list(LoopPart)[1:5]):
        device.launch()
        device.host_ms = device.done_ms if part == waits_in else device.host_ms + 5
        timeline.switch(then, rows.append if part == LoopPart.OPTIMIZER else None)
    assert bool(rows) == bool(starved_ms)
    device.host_ms += 100
    timeline.read()
    assert (rows[0].ms, rows[0].starved_ms) == pytest.approx((3 * max(5, kernel_ms), starved_ms))


@pytest.mark.parametrize(("late_ms", "starved_ms"), [(3, 103), (60, 0)])
def test_a_gpu_that_passes_a_mark_a_time_slice_late_still_waited(monkeypatch, late_ms, starved_ms):
    now = SimpleNamespace(host_ms=0.0, late_ms=0.0)
    device = SimpleNamespace(
        mark=lambda: now.host_ms + now.late_ms, passed=lambda _: True, between_ms=lambda a, b: b - a
    )
    monkeypatch.setattr("time.perf_counter_ns", lambda: now.host_ms * 1e6)
    timeline, rows = Timeline(device, LoopPart.OTHER), []
    now.host_ms, now.late_ms = 100, late_ms
    timeline.switch(LoopPart.FORWARD, rows.append)
    assert rows[0].starved_ms == starved_ms
