"""Launches taken together, and the table and remaining of a sweep."""

import copy
import json
import random

import pytest
from orchestrator.analysis.sweeptable import render_sweep
from scipy import stats

from orchestrator.benchmarks.cases import combine
from orchestrator.cli.progress import Remaining
from orchestrator.launch.environment import Changes
from orchestrator.plan.schedule import tasks_of
from orchestrator.results.case import Case
from orchestrator.results.stats import differ, mean_interval

from ..plan.test_sweeps import points
from ..product import ROOT
from ..stored import launches

STORED = json.loads((ROOT / "tests/records/format1.jsonl").read_text().splitlines()[0])


def launch(replicate, step_ms, **fields):
    record = copy.deepcopy(STORED) | {"replicate": replicate, "warnings": []} | fields
    record["summary"] |= {"step_ms_mean": step_ms, "peak_resident_bytes": 2**30 + replicate}
    return record


def test_a_rate_is_the_work_over_the_mean_time():
    (whole,) = combine(launches([100, 300]))
    assert whole["summary"]["tokens_per_s"] == pytest.approx(32 * 1024 / 0.2)


def test_intervals_and_tests_are_scipys():
    rng = random.Random(0)
    for _ in range(100):
        one = [rng.gauss(10, 1) for _ in range(rng.randint(2, 6))]
        other = [rng.gauss(12, 2) for _ in range(rng.randint(2, 6))]
        low, high = stats.ttest_1samp(one, 0).confidence_interval()
        assert mean_interval(one) == pytest.approx((high - low) / 2)
        assert differ(one, other) == (stats.ttest_ind(one, other, equal_var=False).pvalue < 0.05)


def test_launches_are_the_samples_and_a_failed_one_is_said():
    crashed = launch(3, None, status="crashed", reason="It fell.")
    (case,) = combine([launch(0, 9.0), launch(1, 10.0), launch(2, 11.0), crashed])
    assert (case["launches"], case["summary"]["step_ms_mean"]) == (3, 10)
    assert case["interval"] == pytest.approx(4.3027 / 3**0.5 / 10, rel=1e-4)
    assert case["summary"]["peak_resident_bytes"] == 2**30 + 2
    assert "Replicate 3 is left out" in case["warnings"][0]
    (case,) = combine([launch(0, 9.0), launch(1, 1.0, status="incorrect")])
    assert case["status"] == "incorrect"


def test_a_warning_of_several_launches_stands_once():
    held = "Rank {} held the others up by {} ms in one step.".format
    said = [
        [held(1, 9.5), "It took 1 s.", "It took 2 s.", "Same."],
        [held(0, 7), "Same."],
        [held(1, "1.2e+04")],
        [],
    ]
    (case,) = combine([launch(at, 1.0, warnings=own) for at, own in enumerate(said)])
    assert case["warnings"] == [
        f"{held(1, 9.5)} This was so in 2 of 4 launches; the figures are the first one's.",
        "It took 1 s.",
        "It took 2 s.",
        "Same.",
        held(0, 7),
    ]


@pytest.mark.parametrize("length", [1, 200])
def test_the_table_fits_80_columns_and_text_stays_text(length):
    records = [
        launch(0, 5.0, id=value, arguments=[f"env.A={value * length}\x1b[2J"]) for value in "xy"
    ]
    text = render_sweep(records, ())
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert text.count("5.000") == 2


def test_other_hardware_or_versions_are_noticed():
    first = launch(0, 1.0)
    first["environment"]["topology"]["nodes"] = 1
    changes, case = Changes([first]), Case.from_json(first["case"])
    now = copy.deepcopy(first["environment"])
    assert changes.since_first(case, now) == []
    now |= {"hardware_fingerprint": "other", "cpu": "a new CPU"}
    now["versions"]["torch"] = "9.9"
    hardware, torch = changes.since_first(case, now)
    assert "a new CPU" in hardware and "to 9.9" in torch


def test_time_left_goes_by_kind_and_counts_starts():
    tasks = tasks_of(points("model=gpt2 executor=eager,compile seed=1,2"), 2)
    now = [0.0]
    remaining = Remaining(tasks, lambda: now[0])
    assert remaining.left_s() is None
    now[0] += 10
    remaining.tick(starting=True)
    for task, seconds in zip(tasks, (1, 1, 50), strict=False):
        now[0] += seconds
        remaining.finish(task)
    assert remaining.left_s() == 10 + 2 * 1 + 3 * 50
