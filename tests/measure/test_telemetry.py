"""Energy and GPU health, from samples with known answers and from a real GPU."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.model.summary import summarise
from orchestrator.benchmarks.warnings import hardware_warnings
from orchestrator.measure.nvml import Health
from orchestrator.measure.telemetry import POLL_S, Reading

from ..benchmarks.model.test_feed import suite
from ..cases import gpu_ranks, machine, plan

WELL = Health(40, 1980, [], 7, 0, 1)


def polled(watts, seconds, period_s=0.1, offset_s=0.0):
    reading = Reading().with_health(WELL)
    for poll in range(int(seconds / POLL_S)):
        moves = math.floor((poll * POLL_S + offset_s) / period_s)
        reading = reading.with_energy(poll * POLL_S, 1e6 + watts * moves * period_s)
    return reading


@given(st.floats(50, 1000), st.floats(1.4, 5), st.floats(0.02, 0.15), st.floats(0, 1))
def test_power_is_within_one_poll_however_seldom_the_counter_moves(watts, seconds, period, offset):
    found = polled(watts, seconds, period, offset).power()["power_w"]
    assert found == pytest.approx(watts, rel=POLL_S / (seconds - 2 * period - 2 * POLL_S))


@pytest.mark.parametrize(
    ("reading", "why"),
    [
        (polled(500, 0.9), "needs over 1 s"),
        (polled(500, 0.05), "needs over 1 s"),
        (polled(500, 3).with_health(WELL._replace(processes=2)).with_health(WELL), "other proc"),
        (Reading().with_energy(0, None).with_energy(2, None), "no energy counter"),
    ],
)
def test_what_cannot_be_counted_is_null_with_its_reason(reading, why):
    assert list(reading.power()) == ["no_energy"] and why in reading.power()["no_energy"]


def test_health_is_the_worst_of_the_samples_and_errors_count_from_the_first():
    hot = Health(88, 1200, ["thermal slowdown"], 9, 0, 1)
    last = WELL._replace(ecc_corrected=10, throttle_reasons=["power cap"])
    found = Reading().with_health(WELL).with_health(hot).with_health(last).health()
    assert found == {
        "temperature_c": 88, "min_sm_clock_mhz": 1200, "ecc_corrected": 3, "ecc_uncorrected": 0,
        "throttle_reasons": ["power cap", "thermal slowdown"],
    }  # fmt: skip
    case = plan("model=gpt2 strategy=ddp", machine(gpus=2)).case
    well, ill = gpu_ranks([1.0], [1.0])
    notices = hardware_warnings(case, [well, ill.replace(**found)], 8)
    assert [(own.code, own.fields.get("rank")) for own in notices][1] == ("ecc_errors", 1)


def test_a_steps_energy_is_that_of_all_gpus_and_its_tokens_count_once():
    def summary(words, **fields):
        case = plan(f"model=gpt2 {words}", machine(gpus=2)).case
        ranks = gpu_ranks([100.0], [200.0], power_w=600.0, tokens_per_step=1200, **fields)
        own = summarise(case, ranks)[0]
        return own.energy_j, own.tokens_per_j, own.no_energy

    assert summary("strategy=ddp") == (240, 10, None)
    assert summary("strategy=tp") == (240, 5, None)
    assert summary("strategy=ddp", device_uuid="one") == (None, None, "ranks shared a GPU")
    assert summary("strategy=ddp phase=backward")[:2] == (None, None)


def test_a_search_for_energy_on_the_cpu_is_refused(product):
    run = product.run("+model=gpt2-tiny", "search=best", "search.objective=tokens_per_j")
    assert run.status == 2 and "needs NVIDIA GPUs" in run.stderr


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_gpu(product):
    each = {"model": "gpt2", "batch_size": 16, "warmup": 2}
    long, short = suite(product, [each | {"steps": 60}, each | {"steps": 3}], "cuda").records
    summary = long["summary"]
    assert 20 < summary["temperature_c"] < 100 and summary["ecc_uncorrected"] in (0, None)
    assert short["summary"]["energy_j"] is None and "over 1 s" in short["summary"]["no_energy"]
    if summary["no_energy"] == "other processes used the GPU":
        pytest.skip(summary["no_energy"])
    assert 100 < summary["energy_j"] / summary["step_ms_mean"] * 1e3 < 1500
    assert summary["tokens_per_j"] == pytest.approx(16 * 1024 / summary["energy_j"])
