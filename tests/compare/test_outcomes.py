"""INCONCLUSIVE, the gate's third outcome."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.registry import cases_of
from orchestrator.compare.formats import as_json, as_markdown, render
from orchestrator.compare.gate import of_two_runs
from orchestrator.compare.policy import Policy

from ..stored import around, decoded, launches

NOISY = [100, 80, 125, 90, 110]


def runs_with(times):
    """Among 50 cases, where the correction leaves a noisy one undecided."""
    rest = [launches(around(100), seed=seed) for seed in range(1, 50)]
    return [launches([100, 110, 90]), *rest], [launches(times), *rest]


def test_an_undecided_interval_beyond_the_threshold_is_not_passed(compare):
    result = compare(*runs_with([145, 160, 131]))
    (low, _), found = result.cases[0]["time"]["interval"], result.found
    assert low > 1.1 and result.verdicts()[0] == "can't tell"
    assert (result.status, found["outcome"], found["passed"]) == (0, "inconclusive", None)
    assert [case["inconclusive"] for case in result.cases[:2]] == [True, False]
    for text in (result.text, result.markdown):
        assert "INCONCLUSIVE: 1 undecided case looks worse" in text and "PASSED" not in text
        assert "the worst has 1.453 (" in text


@pytest.mark.parametrize(
    ("policy", "status", "outcome"),
    [
        ("{}", 0, "inconclusive"),
        ("fail_on: [inconclusive]", 1, "inconclusive"),
        ("fail_on: [cant_tell]", 1, "failed"),
        ("{fail_on: [inconclusive], thresholds: {time: 100%}}", 0, "passed"),
        ("{fail_on: [inconclusive], cases: [{match: {seed: 0}, quarantine: true}]}", 0, "passed"),
    ],
)
def test_the_policy_decides_what_it_returns(compare, policy, status, outcome):
    result = compare(*runs_with([145, 160, 131]), policy=policy)
    assert (result.status, result.found["outcome"]) == (status, outcome)
    assert f"{outcome.upper()}: " in result.text and bool(result.found["faults"]) == status
    assert (result.found["passed"] is False) == status


def test_noise_that_does_not_look_worse_passes_and_a_regression_still_fails(compare):
    policy = "fail_on: [inconclusive]"
    result = compare([launches(around(100))], [launches(NOISY)], policy=policy)
    assert result.status == 0 and result.text.endswith("PASSED: no regression found; 1 undecided.")
    base, new = runs_with([145, 160, 131])
    new[1] = launches(around(200), seed=1)
    assert compare(base, new, policy=policy).found["faults"] == ["1 case regressed"]


times = st.lists(st.floats(0, 1).map(lambda x: 100 * math.exp(x)), min_size=2, max_size=5)


@given(st.lists(st.tuples(times, times), min_size=1, max_size=3), st.booleans())
def test_no_format_says_passed_beside_an_interval_beyond_the_threshold(pairs, in_rounds):
    sides = (
        cases_of(decoded(r for n, own in enumerate(pairs) for r in launches(own[side], seed=n)))
        for side in (0, 1)
    )
    result = of_two_runs(*sides, Policy(), in_rounds)
    found = json.loads(as_json(result))
    intervals = filter(None, (case["time"]["interval"] for case in found["cases"]))
    if any(low > 1.02 for low, _ in intervals):
        assert not found["passed"] and "PASSED" not in render(result) + as_markdown(result)
    assert f"{found['outcome'].upper()}: " in render(result)


def test_energy_is_compared_for_the_same_work_and_fails_only_under_a_threshold(compare):
    def run(joules, **case):
        return [launches(around(100), summary={"energy_j": around(joules)}, **case)]

    result = compare(run(50), run(60))
    assert result.verdicts("energy") == ["higher"] and result.found["outcome"] == "passed"
    assert compare(run(50), run(60), policy="thresholds: {energy: 10%}").status == 1
    (case,) = compare(run(50), run(60, global_batch_size=64)).cases
    assert (case["energy"]["verdict"], case["energy"]["ratio"]) == ("lower", pytest.approx(0.6))


def test_passed_stays_true_as_released_where_there_is_no_interval(compare):
    rest = [launches([100], seed=seed) for seed in range(1, 50)]
    result = compare([launches([100]), *rest], [launches([120]), *rest])
    assert (result.cases[0]["time"]["interval"], result.verdicts()[0]) == (None, "can't tell")
    found = result.found
    assert (result.status, found["outcome"], found["passed"]) == (0, "inconclusive", True)


@pytest.mark.parametrize("key", ["new_tokens", "duration_s"])
def test_a_rule_can_match_the_length_of_a_request_or_a_burn_in(compare, key):
    base, new = ([launches(around(ms), **{key: n}) for n in (8, 16)] for ms in (100, 200))
    result = compare(base, new, policy=f"cases: [{{match: {{{key}: 8}}, quarantine: true}}]")
    assert [case["regressed"] for case in result.cases] == [False, True]
