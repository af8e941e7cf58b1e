"""The cases of scripts/benchmarks/kernel_targets.py, and its verdicts on made-up metrics."""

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


@pytest.mark.parametrize(("table", "count"), [("loss", 20), ("memory", 215), ("models", 10)])
def test_a_gpu_with_liger_would_run_every_case(tmp_path, table, count):
    (tmp_path / "s.yaml").write_text(json.dumps({"include": list(script.TABLES[table][0]())}))
    request = read_request([f"suite={tmp_path / 's.yaml'}", "device=cuda"], [], multirun=False)
    points = plan_points(
        request, Allocation.of(machine(1, versions={"triton": "3.6", "liger": "0.8"}))
    )
    groups = [group for point in points for group in point.groups]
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
