"""Launches taken together, and a sweep's table and time estimate."""

import copy
import json
import random

import numpy
import pytest
from scipy import stats

from orchestrator.benchmarks.registry import cases_of
from orchestrator.cli.progress import Remaining
from orchestrator.launch.environment import EnvironmentChanges
from orchestrator.plan.schedule import tasks_of
from orchestrator.results.stats import mean_interval, of_launches
from orchestrator.results.warnings import warning

from ..plan.test_sweeps import points
from ..product import ROOT
from ..stored import decoded, launches, printed, with_warnings

STORED = json.loads((ROOT / "tests/records/format1.jsonl").read_text().splitlines()[0])


def launch(replicate, step_ms, **fields):
    record = copy.deepcopy(STORED) | {"replicate": replicate, "warnings": []} | fields
    record["summary"] |= {"step_ms_mean": step_ms, "peak_resident_bytes": 2**30 + replicate}
    return record


def combine(records):
    return cases_of(decoded(records))


def test_a_rate_is_the_work_over_the_mean_time():
    (whole,) = combine(launches([100, 300]))
    assert whole.summary.tokens_per_s == pytest.approx(32 * 1024 / 0.2)


def test_intervals_and_tests_are_scipys():
    rng = random.Random(0)
    for _ in range(100):
        one = [rng.gauss(10, 1) for _ in range(rng.randint(2, 6))]
        other = [rng.gauss(12, 2) for _ in range(rng.randint(2, 6))]
        low, high = stats.ttest_1samp(one, 0).confidence_interval()
        assert mean_interval(one) == pytest.approx((high - low) / 2)
        # As `compare` decides: Student's test of the logarithms, and an interval without 1.
        significant = stats.ttest_ind(numpy.log(one), numpy.log(other)).pvalue < 0.05
        low, high = of_launches(one, other).interval
        assert of_launches(one, other).is_significant == (significant and not low <= 1 <= high)


def test_launches_are_the_samples_and_a_failed_one_is_said():
    crashed = launch(3, None, status="crashed", reason="It fell.")
    (case,) = combine([launch(0, 9.0), launch(1, 10.0), launch(2, 11.0), crashed])
    assert (len(case.good), case.summary.step_ms_mean) == (3, 10)
    assert case.interval == pytest.approx(4.3027 / 3**0.5 / 10, rel=1e-4)
    assert case.summary.peak_resident_bytes == 2**30 + 2
    assert "Replicate 3 is left out" in case.warnings[0]
    (case,) = combine([launch(0, 9.0), launch(1, 1.0, status="incorrect")])
    assert case.first.status == "incorrect" and not case.good


def test_a_warning_of_several_launches_stands_once():
    def paused(rank, ms):
        return warning("rank_paused", f"Rank {rank} paused for {ms} ms.", rank=rank, pause_ms=ms)

    one, two = (warning("took", f"It took {seconds} s.", seconds=seconds) for seconds in (1, 2))
    same = warning("same", "Same.")
    given = [[paused(1, 9.5), one, two, same], [paused(0, 7), same], [paused(1, 1.2e4)], []]
    (case,) = combine([with_warnings(launch(at, 1.0), *own) for at, own in enumerate(given)])
    assert case.warnings == [
        "Rank 1 paused for 9.5 ms. Seen in 2 of 4 launches; the numbers are from the first.",
        "It took 1 s.",
        "It took 2 s.",
        "Same.",
        "Rank 0 paused for 7 ms.",
    ]


@pytest.mark.parametrize("length", [1, 200])
def test_the_table_fits_80_columns_and_text_stays_text(length):
    records = [
        launch(0, 5.0, id=value, arguments=[f"env.A={value * length}\x1b[2J"]) for value in "xy"
    ]
    text = printed(records)
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert text.count("5.000") == 2


def test_other_hardware_or_versions_are_noticed():
    first = launch(0, 1.0)
    first["environment"]["topology"]["nodes"] = 1
    changes, later = EnvironmentChanges(decoded([first])), copy.deepcopy(first)
    assert changes.since_first(*decoded([later])) == []
    later["environment"] |= {"hardware_fingerprint": "other", "cpu": "a new CPU"}
    later["environment"]["versions"]["torch"] = "9.9"
    hardware, torch = changes.since_first(*decoded([later]))
    assert (hardware.fields, torch.fields) == ({"what": "hardware"}, {"what": "torch"})
    assert "a new CPU" in hardware.text and "to 9.9" in torch.text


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
