"""The statistics of a comparison, against SciPy, integration and simulation."""

import math

import numpy
import pytest
import scipy
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.results import stats
from scripts.benchmarks import false_alarms

TIMES = st.integers(1, 10**6).map(lambda n: n / 1000)
SIDE = st.lists(TIMES, min_size=2, max_size=8, unique=True)


@pytest.mark.parametrize("replicates", [2, 5])
def test_a_suite_against_itself_rarely_alarms_and_intervals_hold(replicates):
    rates = false_alarms.of_compare(100, replicates)
    assert rates.alarms <= 0.05 and 0.93 <= rates.coverage <= 0.97


def test_the_simulation_does_fool_a_test_on_steps_and_not_one_replicate():
    naive = false_alarms.of_one_process(20)
    assert naive.alarms == 1 and naive.coverage < 0.7
    assert false_alarms.of_compare(60, replicates=1).alarms <= 0.05


def test_a_real_slowdown_alarms_and_its_intervals_hold_under_other_noise():
    rates = false_alarms.of_compare(40, 5, truth=1.1, noisier=3)
    assert rates.alarms == 1 and 0.93 <= rates.coverage <= 0.97


def test_looking_after_every_round_does_not_add_false_findings():
    ours, plain = false_alarms.of_rounds(6, rounds=20)
    assert ours <= 0.05 and plain > 0.1


@given(SIDE, SIDE)
def test_launches_agree_with_scipy(base, new):
    found, logs = stats.of_launches(base, new), (numpy.log(new), numpy.log(base))
    student, welch = (scipy.stats.ttest_ind(*logs, equal_var=equal) for equal in (True, False))
    assert found.p == pytest.approx(student.pvalue)
    if min(len(base), len(new)) < 3:
        assert found.log + found.half == pytest.approx(student.confidence_interval().high)
    else:
        error = math.hypot(*map(scipy.stats.sem, logs))
        narrowest = scipy.stats.t.ppf(0.975, student.df) * error
        widest = welch.confidence_interval().high - found.log
        assert narrowest * (1 - 1e-6) <= found.half <= widest * (1 + 1e-6)


@given(st.lists(st.tuples(TIMES, TIMES), min_size=2, max_size=12), st.floats(1e-3, 1e3))
def test_neither_the_unit_nor_the_order_of_the_sides_matters(pairs, unit):
    base, new = zip(*pairs, strict=True)
    assume(numpy.log(numpy.divide(new, base)).std() > 1e-6 and len({*base}) > 1)
    for method in (stats.of_launches, stats.of_pairs, stats.of_rounds):
        one = method(base, new)
        other = method([unit * ms for ms in new], [unit * ms for ms in base])
        assert (-other.log, other.half, other.p) == pytest.approx(
            (one.log, one.half, one.p), 1e-5, 1e-9
        )


def test_rounds_go_by_the_bayes_factor_of_the_t_statistic():
    gaps = numpy.array([0.03, 0.05, 0.02, 0.04, 0.045, 0.025])
    t, count = scipy.stats.ttest_1samp(gaps, 0).statistic, len(gaps)

    def likelihood(effect):
        return scipy.stats.nct.pdf(t, count - 1, effect * count**0.5) * scipy.stats.norm.pdf(
            effect, 0, 10**0.5
        )

    factor = scipy.integrate.quad(likelihood, -2, 12)[0] / scipy.stats.t.pdf(t, count - 1)
    found = stats.of_rounds([1.0] * count, numpy.exp(gaps))
    assert found.p == pytest.approx(1 / factor, rel=1e-3)
    # The interval ends where the test would just reject.
    edge = math.exp(found.log - found.half)
    assert stats.of_rounds([edge] * count, numpy.exp(gaps)).p == pytest.approx(0.05)
    assert stats.of_rounds([1, 1], [2, 2.001]).interval is None


def test_holm_by_hand():
    tests = [stats.Ratio(0, 1, p, "launches") for p in (0.04, 0.01, 0.011, 0.5)]
    exact = stats.Ratio(1, 0, 0.0, "exact")
    assert stats.corrected([*tests, exact]) == pytest.approx([0.08, 0.04, 0.04, 0.5, 0])
