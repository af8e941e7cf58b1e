"""Metrics from samples with known answers."""

import random
import statistics

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.model.straggler import find_lag
from orchestrator.benchmarks.model.summary import step_warnings, summarise
from orchestrator.benchmarks.warnings import hardware_warnings
from orchestrator.display.text import number
from orchestrator.results.machine import peak_tflops

from ...cases import gpu_ranks, machine, plan


@pytest.fixture(scope="module")
def case():
    return plan("model=gpt2 strategy=ddp", machine(gpus=2)).case


@pytest.mark.parametrize(
    ("words", "cures"),
    [
        ("", "executor=compile executor.scope=block, or executor=cudagraphs."),
        ("executor=compile", "a larger batch_size, or executor.cudagraphs=true."),
        ("strategy=fsdp1", "a larger batch_size, or executor=compile executor.scope=block."),
        ("strategy=pp strategy.schedule=zero_bubble", "Try a larger batch_size."),
        ("strategy=pp", "a larger batch_size, or executor=compile executor.scope=block."),
    ],
)
def test_an_idle_gpu_is_warned_of_with_what_the_layout_allows(words, cures):
    def said(*shares):
        case = plan(f"model=gpt2 strategy=ddp {words}", machine(gpus=2)).case
        pairs = zip(gpu_ranks([10.0], [10.0]), shares, strict=True)
        ranks = [rank.replace(gpu_busy_share=share) for rank, share in pairs]
        warnings = step_warnings(case, ranks, *summarise(case, ranks))
        return [own.text for own in warnings if own.code == "host_bound"]

    (text,) = said(0.99, 0.3)
    assert "only 30%" in text and text.endswith(cures) and not said(0.99, 0.85)


def test_a_shared_gpu_has_no_busy_share(case):
    ranks = gpu_ranks([10.0], [10.0], gpu_busy_share=0.5, device_uuid="one")
    assert summarise(case, ranks)[0].gpu_busy_share is None


def test_ranks_are_not_pooled_and_rates_use_the_mean(case):
    # The ranks see each pause in different steps: per-step maxima would count it twice.
    ranks = gpu_ranks([10, 10, 60, 10, 10], [10, 60, 10, 10, 15], tokens_per_step=210)
    summary, _ = summarise(case, ranks)
    assert (summary.pace_rank, summary.step_ms_mean, summary.step_ms_median) == (1, 21, 10)
    assert (summary.tokens_per_s, summary.tokens_per_s_per_device) == pytest.approx(
        (20_000, 10_000)
    )
    assert summary.mfu is None and summary.samples_per_s is None


@given(st.lists(st.lists(st.floats(0.01, 1e4), min_size=6, max_size=6), min_size=1, max_size=5))
def test_statistics_are_those_of_the_longest_window(case, samples):
    summary, _ = summarise(case, gpu_ranks(*samples, samples_per_step=1))
    longest = samples[summary.pace_rank]
    assert sum(longest) == pytest.approx(max(map(sum, samples)))
    assert summary.samples_per_s == pytest.approx(6e3 * len(samples) / sum(longest))
    assert summary.step_ms_median == pytest.approx(statistics.median(longest))
    assert summary.step_ms_std == pytest.approx(statistics.stdev(longest), abs=1e-9)
    deciles = statistics.quantiles(longest, n=10, method="inclusive")
    assert (summary.step_ms_p10, summary.step_ms_p90) == pytest.approx((deciles[0], deciles[-1]))


def test_mfu_of_gpt2_at_502k_tokens_a_second(case):
    flops = 32768 * (6 * (84_934_656 + 50304 * 768) + 12 * 12 * 768 * 1024)
    ranks = gpu_ranks([65.3], [65.3], flops_per_step=flops)
    assert summarise(case, ranks)[0].mfu == pytest.approx(0.43, abs=0.005)
    shared, _ = summarise(case, [rank.replace(device_uuid="one") for rank in ranks])
    assert shared.mfu is None and shared.tflops_per_s_per_device is None


@pytest.mark.parametrize(
    ("name", "dtype", "tf32", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", False, 989),
        ("NVIDIA H100 PCIe", "float16", False, 756),
        ("NVIDIA A100-SXM4-80GB", "float32", True, 156),
        ("NVIDIA H200", "float32", False, 67),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bfloat16", False, None),
        ("NVIDIA A100-SXM-64GB", "bfloat16", False, None),
        ("NVIDIA GH200 480GB", "bfloat16", False, 989),
        ("NVIDIA GB200", "bfloat16", False, 2500),
        ("NVIDIA B300 SXM6 AC", "float32", True, 1125),
        ("AMD Instinct MI300X", "float32", False, 163.4),
        ("AMD Instinct MI355X", "float32", True, None),
        ("NVIDIA L40", "bfloat16", False, None),
        ("NVIDIA RTX A1000", "bfloat16", False, None),
    ],
)
def test_peaks(name, dtype, tf32, peak):
    assert peak_tflops(name, dtype, tf32) == peak


def noisy_work(seed, ranks, steps):
    noise = random.Random(seed)
    return pd.DataFrame([[noise.uniform(98, 102) for _ in range(ranks)] for _ in range(steps)])


@given(st.integers(), st.integers(2, 9), st.integers(10, 40), st.integers(1, 5), st.data())
def test_the_slowed_rank_is_named_and_no_other(seed, ranks, steps, every, data):
    work = noisy_work(seed, ranks, steps)
    assert find_lag(work, 5) is None
    slow = data.draw(st.integers(0, ranks - 1))
    work.iloc[every - 1 :: every, slow] += 20 * every
    lag = find_lag(work, 6)
    assert (lag.rank, lag.recurring) == (slow, True)
    assert lag.excess_ms == pytest.approx(20 * every * (steps // every) / steps, abs=4)


def test_one_pause_is_no_straggler_and_hides_none():
    work = noisy_work(0, 3, 20)
    work.iloc[7, 0] += 2000
    lag = find_lag(work, 10)
    assert (lag.rank, lag.recurring) == (0, False)
    work[2] += 30
    lag = find_lag(work, 11.5)
    assert (lag.rank, lag.recurring) == (2, True)


def test_microseconds_make_no_straggler_among_ranks_that_share_cores():
    ranks = gpu_ranks([0.1] * 9, [0.4] * 9, wait_ms=[0.0] * 9)
    assert summarise(plan("model=gpt2 strategy=ddp").case, ranks)[0].straggler_rank is None


def test_ranks_that_take_turns_at_being_slow_have_no_straggler():
    work = pd.DataFrame({0: [200, 100] * 5, 1: [100, 170] * 5})
    assert find_lag(work, 9) is None


@pytest.mark.parametrize(
    ("times", "fields", "expected"),
    [
        ([10.0] * 9, {"throttle_reasons": ["power cap"], "alloc_retries": 0}, None),
        ([10.0] * 6 + [11.0] * 3, {}, ("drift", {"early_ms": 10, "late_ms": 11})),
        ([10, 10, 10, 10, 90], {}, ("uneven_steps", {"mean_ms": 26, "median_ms": 10})),
        ([10.0], {"alloc_retries": 4}, ("alloc_retries", {"retries": 4})),
        ([10.0], {"flops_per_step": 10**14}, ("above_peak", {"mfu": pytest.approx(1e4 / 989)})),
        (
            [10.0],
            {"throttle_reasons": ["thermal slowdown"]},
            ("throttled", {"reasons": ["thermal slowdown"]}),
        ),
        ([10.0], {"device_uuid": "one"}, ("shared_device", {})),
    ],
)
def test_warnings(case, times, fields, expected):
    ranks = gpu_ranks(times, times, **fields)
    found = [
        *hardware_warnings(case, ranks, 8),
        *step_warnings(case, ranks, *summarise(case, ranks)),
    ]
    assert [(notice.code, notice.fields) for notice in found] == ([expected] if expected else [])


@given(st.floats(1e-9, 1e12))
def test_a_printed_number_keeps_four_digits(value):
    assert float(number(value).replace(",", "")) == pytest.approx(value, rel=5.1e-4, abs=0)


@pytest.mark.parametrize(
    ("own_ms", "straggler", "uneven"),
    [
        ((100, 100, 100, 140), None, [3]),
        ((100, 125, 100, 140), 1, [3]),
        ((100, 100, 100, 250), 3, []),
    ],
    ids=["the head", "a slow GPU beside it", "far more than the head"],
)
def test_an_uneven_stage_is_not_a_slow_gpu(own_ms, straggler, uneven):
    case = plan("model=gpt2 strategy=pp", machine(gpus=4)).case
    ranks = [
        rank.replace(own_ms=[ms] * 3, stage_blocks=[3], stage_extra_blocks=rank.rank // 3)
        for rank, ms in zip(gpu_ranks(*[[200.0] * 3] * 4), own_ms, strict=True)
    ]
    summary, lag = summarise(case, ranks)
    found = [own for own in step_warnings(case, ranks, summary, lag) if own.code == "uneven_stage"]
    assert (summary.straggler_rank, [own.fields["stage"] for own in found]) == (straggler, uneven)


@pytest.mark.parametrize(
    ("slow", "cause"),
    [
        ({"gpu_busy_share": 0.6, "launch_ms": 130.0}, "host"),
        ({"gpu_busy_share": 1.0, "launch_ms": 130.0}, "compute"),
        ({"data_wait_ms": [30.0] * 3}, "input"),
    ],
)
def test_the_cause_of_a_lag(slow, cause):
    case = plan("model=gpt2 strategy=tp", machine(gpus=2)).case
    usual = {"launch_ms": 90.0, "data_wait_ms": [1.0] * 3}
    one, other = gpu_ranks(*[[140.0] * 3] * 2, own_ms=[100.0] * 3, **usual)
    summary, _ = summarise(case, [one, other.replace(own_ms=[130.0] * 3, **slow)])
    assert (summary.straggler_rank, summary.straggler_cause) == (1, cause)


def test_without_steps_that_send_nothing_there_is_no_exposed_communication():
    case = plan("model=gpt2 strategy=ddp breakdown=true", machine(gpus=2)).case
    one, other = gpu_ranks(*[[140.0] * 3] * 2, forward_ms=40.0, compute_ms=100.0)
    assert summarise(case, [one, other])[0].exposed_ms == 40
    summary, _ = summarise(case, [one, other.replace(compute_ms=None)])
    assert (summary.forward_ms, summary.compute_ms, summary.exposed_ms) == (40, None, None)
