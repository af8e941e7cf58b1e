"""Operator benchmarks from the command line, from Python and from pytest."""

import json
import subprocess
import sys

import pytest

import orchestrator

from ...product import MODELS


def own(name):
    return "+op=file", f"op.path={MODELS / 'operators.py'}:{name}"


def statuses(run):
    frame = orchestrator.load(run.out)
    assert frame["id"].is_unique
    return {
        (row["shape"][0], row["variant"]): row["status"]
        for _, row in frame.fillna({"variant": ""}).iterrows()
    }


def test_a_built_in_operator(product):
    words = ("shapes=[[8,64],[1000000,1000000]]", "dtypes=[fp32,bf16]", "variants=[Eager,triton]")
    run = product.run("+op=rms_norm", *words, "metrics=[time,interval,bandwidth,error]")
    frame = orchestrator.load(run.out)
    assert run.status == 0 and list(frame["status"]) == ["ok", *["skipped"] * 3] * 2
    assert "too large" in frame["reason"][2] and list(frame["bytes_per_step"].dropna()) == [
        4352,
        2176,
    ]
    planned = json.loads((run.out / "plan.json").read_text())["cases"]
    assert [case["id"] for case in planned] == list(frame["id"])
    assert max(map(len, run.stdout.splitlines()[:-1])) <= 80
    assert "GB/s" in run.stdout and "1 proc" in run.stdout and "MiB" not in run.stdout


def test_every_fault_costs_only_its_own_case(product):
    run = product.run(
        *own("faulty"), "shapes=[[1],[2],[3],[4]]", "skip_variants=[WRONG]", "timeout_s=5"
    )
    names = ("Torch", "crashing", "hanging", "greedy")
    expected = {(size, name): "ok" for size in (1, 2, 3) for name in names}
    expected |= {(1, "crashing"): "crashed", (2, "hanging"): "timeout", (3, "greedy"): "oom"}
    assert run.status == 1 and statuses(run) == expected | {(4, ""): "skipped"}
    frame = orchestrator.load(run.out)
    assert frame[frame["status"] == "ok"]["speedup"].notna().all()
    assert "SIGSEGV" in run.stdout and "Traceback" not in run.stdout + run.stderr


@pytest.mark.gpu
def test_a_device_side_assert_costs_only_its_own_case(product):
    run = product.run(*own("asserting"), "shapes=[[1],[2]]", device="cuda")
    assert statuses(run) == {
        (1, "torch"): "ok",
        (1, "beyond"): "error",
        (2, "torch"): "ok",
        (2, "beyond"): "ok",
    }
    assert "device-side assert" in " ".join(run.stdout.split())


def test_an_incorrect_variant_fails_the_run(product):
    run = product.run(*own("faulty"), "shapes=5", "variants=[torch,Wrong]")
    assert (run.status, statuses(run)) == (1, {(5, "Torch"): "ok", (5, "wrong"): "incorrect"})
    assert set(orchestrator.load(run.out)["dtype"]) == {"float64"}


def test_a_lone_function_is_one_variant_unless_more_are_asked_for(tmp_path):
    words = [*own("lone"), "shapes=8", "device=cpu", "peak_gb_per_s=1e-9"]
    row = orchestrator.run([*words, f"out={tmp_path / 'a'}"]).squeeze()
    assert row["variant"] == "eager" and row["gb_per_s"] == pytest.approx(
        64e-6 / row["step_ms_median"]
    )
    frame = orchestrator.run([*words, "variants=[eager,compile]", f"out={tmp_path / 'b'}"])
    assert list(frame["status"]) == ["ok", "ok"] and frame["graphs"][1] == 1


def test_an_unknown_function_is_refused_before_a_worker_starts(product):
    run = product.run("+op=torch", "op.function=sigmiod")
    assert run.status == 2 and "Did you mean sigmoid?" in run.stderr and not run.out.exists()


def test_bench_saves_the_same_format_and_never_overwrites(tmp_path):
    import torch

    frame = orchestrator.bench(torch.neg, torch.ones(3), name="neg", out=tmp_path)
    assert frame.equals(orchestrator.load(tmp_path)) and frame["shape"][0] == [3]
    with pytest.raises(orchestrator.RequestError, match="never overwrites"):
        orchestrator.bench(torch.neg, torch.ones(3), out=tmp_path)
    with pytest.raises(orchestrator.RequestError, match="Did you mean cache"):
        orchestrator.bench(torch.neg, torch.ones(3), timer={"cahce": "hot"})


def test_the_pytest_fixture(product):
    (product.folder / "test_mine.py").write_text(
        "import torch\n"
        "def test_good(torch_bench):\n"
        "    assert torch_bench(torch.neg, torch.ones(256))['extra_host_bytes'][0] == 1024\n"
        "def test_bad(torch_bench):\n"
        "    torch_bench({'a': torch.neg, 'b': torch.abs}, torch.ones(4))\n"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "orchestrator.pytest_plugin",
        "--bench-out=out",
    ]
    environ = product.environ(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    done = subprocess.run(command, cwd=product.folder, env=environ, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout and "b is incorrect" in done.stdout, done.stdout
    frame = orchestrator.load(product.folder / "out")
    assert list(frame["status"]) == ["ok", "ok", "incorrect"]
    assert frame["workload"][0] == "test_mine.py::test_good"
