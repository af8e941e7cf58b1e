"""The cases of the kernels' benchmark scripts, and their verdicts on made-up metrics."""

import json
import math
import runpy
from types import SimpleNamespace

import pandas as pd
import pytest

from orchestrator.launch.placement import Allocation
from orchestrator.plan.request import read_request
from orchestrator.plan.schedule import plan_points

from ..cases import machine
from ..product import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/benchmarks/kernel_targets.py")))
sharded = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/benchmarks/sharded_training.py")))


def planned(folder, cases, **versions):
    (folder / "s.yaml").write_text(json.dumps({"include": list(cases)}))
    request = read_request([f"suite={folder / 's.yaml'}", "device=cuda"], [], multirun=False)
    gpu = machine(1, versions={"triton": "3.6", "liger": "0.8"} | versions)
    return [group for point in plan_points(request, Allocation.of(gpu)) for group in point.groups]


@pytest.mark.parametrize(("table", "count"), [("loss", 20), ("memory", 215), ("models", 10)])
def test_a_gpu_with_liger_would_run_every_case(tmp_path, table, count):
    groups = planned(tmp_path, script.TABLES[table][0]())
    assert sum(len(group.cases()) for group in groups) == count
    assert not any(group.skipped for group in groups)


def contest(**outcomes):
    rows = [
        {"variant": name, "status": "ok", "step_ms_median": outcome}
        if isinstance(outcome, float)
        else {"variant": name, "status": outcome, "step_ms_median": 0.1}
        for name, outcome in outcomes.items()
    ]
    return script.Contest(
        pd.DataFrame([r | {"workload": "op", "shape": [1]} for r in rows]), "op", [1]
    )


@pytest.mark.parametrize(
    ("outcomes", "ratio", "verdict"),
    [
        ({}, 0.75, "met"),
        ({"liger": 2.0}, 1.5, "MISSED"),
        ({"compile": "oom", "liger": "incorrect"}, 0.5, "met"),
        ({"liger": "skipped"}, math.nan, "NOT MEASURED"),
        ({"compile": "error"}, math.nan, "NOT MEASURED"),
        ({"triton": "incorrect"}, math.nan, "NOT MEASURED"),
        ({"triton": math.nan}, math.nan, "NOT MEASURED"),
    ],
)
def test_a_target_is_met_only_against_every_peer_that_can_run(outcomes, ratio, verdict):
    times = {"eager": 6.0, "compile": 4.0, "liger": 5.0, "triton": 3.0} | outcomes
    found = contest(**times).over_fastest(script.PEERS)
    assert found == pytest.approx(ratio, nan_ok=True)
    assert script.Target("", found, most=1).verdict == verdict


def test_a_model_is_held_against_plain_compile_at_every_step():
    def launch(executor, rate, peak, losses, **flags):
        return {
            "workload": "gpt2", "status": "ok", "executor": executor, "executor_args": flags,
            "tokens_per_s": rate, "peak_allocated_bytes": peak, "step_ms_mean": 1.0,
            "ranks": [{"warmup_losses": losses}],
        }  # fmt: skip

    launches = [
        launch("compile", 100, 8, [10, 8, 6]),
        launch("compile", 119, 9, [10, 8, 6], cudagraphs=True, tune_matmuls=True),
        launch("triton", 110, 8, [10, 8, 6], cudagraphs=True, tune_matmuls=True),
        launch("triton", 130, 8, [10, 8.5, 6], cudagraphs=True, tune_matmuls=True),
    ]
    _, targets = script.model_report(pd.DataFrame(launches))
    assert [target.figure for target in targets[:3]] == pytest.approx([1.2, 1, 0.05])
    assert [t.verdict for t in targets] == ["met", "MISSED", "MISSED", *["NOT MEASURED"] * 3]


@pytest.mark.parametrize("table", sharded.RACES)
def test_each_executor_of_a_sharded_table_is_planned_and_found_again(tmp_path, table):
    cases = sharded.race_cases(table, sharded.EXECUTORS, tmp_path)
    groups = planned(tmp_path, cases, torchao="1", transformers="5", thunder="0.2")
    assert not any(group.skipped for group in groups[:3])
    frame = pd.DataFrame(
        {"executor": case.executor, "executor_args": case.executor_args or {}}
        for group in groups
        for case in group.cases()
    )
    found = [list(sharded.launches_of(frame, name).index) for name in sharded.EXECUTORS]
    assert list(filter(None, found)) == [[number] for number in range(len(cases))]
    assert len(cases) == (4 if table.startswith("fp8") else len(found))


def test_the_baseline_is_the_faster_way_to_compile_that_passed_its_check():
    def figures(status, *more):
        rows = [("compile", {}, "ok", 120, 8), ("compile", {"scope": "block"}, status, 110, 10)]
        columns = ["executor", "executor_args", "status", "compute_ms", "peak_allocated_bytes"]
        frame = pd.DataFrame([*rows, ("triton", {}, "ok", 100, 9), *more], columns=columns)
        return [(own.figure, own.verdict) for own in sharded.race_report("fp8", frame)[1]]

    assert figures("ok") == [(1.1, "MISSED"), (0.9, "met")]
    assert figures("incorrect") == [(1.2, "met"), (1.125, "MISSED")]
    assert figures("ok", ("triton", {"coalesce": True}, "ok", 88, 8)) == [
        (1.25, "met"), (0.8, "met")
    ]  # fmt: skip


def test_the_checks_name_each_executor_that_is_incorrect(tmp_path):
    cases = sharded.check_cases(["by-block", "coalesced", "liger"])
    groups = planned(tmp_path, cases, torchao="1")
    assert not any(group.skipped for group in groups)
    frame = pd.DataFrame(
        {
            "executor": case.executor,
            "executor_args": case.executor_args,
            "precision": case.precision,
        }
        for group in groups
        for case in group.cases()
    ).assign(status=["ok", "ok", "incorrect", "error", "oom"])
    rows, (target,) = sharded.check_report(frame)
    assert [tuple(row.values()) for row in rows] == [
        ("by-block", "ok", "error"), ("coalesced", "ok", "oom"), ("liger", "incorrect", "")
    ]  # fmt: skip
    assert target.verdict == "MISSED" and sharded.incorrect(frame) == {"liger"}


def test_fp8s_loss_is_held_against_torchaos_gap_and_the_spread_of_seeds(tmp_path):
    assert not any(group.skipped for group in planned(tmp_path, sharded.loss_cases(), torchao="1"))
    rows = [
        settings | {"seed": seed, "ranks": [{"warmup_losses": [9.0] + [loss + gap] * 20}]}
        for settings, gap in zip(sharded.TRAININGS.values(), (0, -0.1, 0.7), strict=True)
        for seed, loss in enumerate((1.0, 1.2, 1.4))
    ]
    (target,) = sharded.loss_report(pd.DataFrame(rows))[1]
    assert (target.figure, target.verdict) == (pytest.approx(1.5), "MISSED")
