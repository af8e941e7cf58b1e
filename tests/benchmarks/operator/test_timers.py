"""What the timers count. Sleeps and kernel counts give bounds that do not depend on speed."""

import itertools
import random
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.benchmarks.operator.cupti import Activity, busy_ms
from orchestrator.results.stats import median_interval

from ... import clock
from ...stored import codes_of

GPU_TIMERS = ("kernel", "events", "graph")


def one(function, *args, **options):
    row = orchestrator.bench(function, args, **options).iloc[0]
    assert row["status"] == "ok", row["reason"]
    return row


def test_variants_are_interleaved_on_the_same_tensors():
    calls = []
    variants = {
        name: lambda x, name=name: (calls.append((name, x.data_ptr())), -x)[1] for name in "abc"
    }
    frame = orchestrator.bench(variants, (torch.ones(4, dtype=torch.float64),), steps=30)
    assert len({address for _, address in calls}) == 1
    # The last four calls are the second check.
    timed = [name for name, _ in calls[-94:-4]]
    assert all(set(timed[i : i + 3]) == set("abc") for i in range(0, 90, 3))
    assert len({timed[i] for i in range(0, 90, 3)}) == 3
    for name in "abc":
        after = [later for own, later in itertools.pairwise(timed) if own == name]
        assert max(map(after.count, after)) < 0.7 * len(after)
    medians = frame["step_ms_median"]
    assert list(frame["speedup"]) == pytest.approx(list(medians[0] / medians))


@pytest.fixture
def sleep(monkeypatch):
    """Every sleep is a jump of the clock."""
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.jump(seconds, monkeypatch.setattr))
    return time.sleep


def test_only_the_call_is_timed(sleep):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            sleep(1000)
            return -x

        @staticmethod
        def backward(context, gradient):
            sleep(100)
            return -gradient

    timer = {"pause_ms": 60e3, "cache": "cold"}
    row = one(Slow.apply, torch.ones(4), phase="backward", timer=timer, steps=3, warmup=1)
    assert 1e5 <= row["step_ms_min"] <= row["step_ms_max"] < 1.6e5


def test_sampling_by_count_by_time_and_by_interval(sleep):
    noise = random.Random(0)

    def nap():
        sleep(noise.uniform(50, 150))
        return 0

    def samples(**options):
        return one(nap, device="cpu", **options)["ranks"][0]["step_ms"]

    assert len(samples(steps=7)) == 7
    assert sum(samples(timer={"time_s": 1e4})) == pytest.approx(1e7, rel=0.15)
    narrow = samples(timer={"target_error": 0.05, "time_s": 1e6})
    low, high = median_interval(narrow)
    assert (high - low) / (high + low) <= 0.05 and sum(narrow) < 0.5e9
    row = one(nap, device="cpu", timer={"target_error": 1e-9, "time_s": 2500})
    assert codes_of(row)[0] == "wide_interval"


def test_extra_memory_leaves_out_the_inputs_and_the_flush(device):
    row = one(
        lambda x: (x + x) + x, torch.ones(2**20, device=device), timer={"cache": "cold"}, steps=2
    )
    on_device, on_host = (None, 2**23) if device == "cpu" else (2**23, 0)
    assert (row["ranks"][0]["extra_device_bytes"], row["extra_host_bytes"]) == (on_device, on_host)


def test_garbage_of_earlier_calls_does_not_lower_extra_memory(device):
    def littering(x):
        _ = [[] for _ in range(5000)]  # Enough new objects to start the collector.
        cycle = [x + x]
        cycle.append(cycle)
        return cycle[0]

    row = one(littering, torch.ones(2**20, device=device), steps=2)
    assert row["extra_device_bytes" if device == "cuda" else "extra_host_bytes"] == 2**22


def test_the_interval_covers_the_median_95_times_in_100():
    noise = random.Random(0)
    for count in (6, 20, 600):
        intervals = [
            median_interval([noise.lognormvariate(0, 1) for _ in range(count)]) for _ in range(1000)
        ]
        assert 935 <= sum(low <= 1 <= high for low, high in intervals) <= 985
    assert median_interval([1, 2, 3, 4, 5]) is None


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))))
def test_overlapping_kernels_count_once(spans):
    activities = [Activity("k", start, start + length, False) for start, length in sorted(spans)]
    busy = {tick for start, length in spans for tick in range(start, start + length)}
    assert busy_ms(activities) == pytest.approx(len(busy) / 1e6)


@pytest.fixture
def matrix():
    return torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["kernel", "events", "wall", "graph"])
def test_work_on_a_side_stream_is_counted(matrix, timer):
    stream = torch.cuda.Stream()

    def aside(x):
        with torch.cuda.stream(stream):
            return x @ x

    frame = orchestrator.bench(
        {"home": lambda x: x @ x, "aside": aside}, (matrix,), timer=timer, steps=6
    )
    if timer == "graph":
        assert list(frame["status"]) == ["ok", "skipped"] and "another stream" in frame["reason"][1]
    else:
        # No GPU does 2 x 4096³ FLOPs in less.
        assert frame["step_ms_min"][1] > 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["cold", "hot"])
@pytest.mark.parametrize("timer", GPU_TIMERS)
def test_neither_the_host_nor_the_flush_is_in_the_time(timer, cache):
    def dawdling(x):
        time.sleep(0.005)
        return x + 1

    row = one(
        dawdling, torch.ones(64, device="cuda"), timer={"name": timer, "cache": cache}, steps=9
    )
    assert 0 < row["step_ms_min"] < 0.025 and row["host_ms_median"] >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("timer", GPU_TIMERS)
@pytest.mark.parametrize(
    "words", ["op=mm shapes=[[64,64,64]] phase=backward", "op=add shapes=[[64]] op.form=inplace"]
)
def test_calls_that_need_preparing(measure, timer, words):
    result = measure(f"{words} timer={timer} variants=[eager]", "cuda")["eager"]
    assert result.status == "ok" and result.summary.step_ms_median > 0, result.reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("timer", "status"), [("kernel", "ok"), ("events", "ok"), ("graph", "skipped")]
)
def test_a_call_that_synchronises_does_not_deadlock(timer, status):
    frame = orchestrator.bench(
        lambda x: x.sum().item(), (torch.ones(9, device="cuda"),), timer=timer, steps=3
    )
    assert frame["status"][0] == status


@pytest.mark.gpu
def test_the_breakdown_and_the_name_filter(matrix):
    def chain(x):
        return x.sin().sin().cos()

    whole = one(chain, matrix, steps=5, bytes=1)
    kernels = {"sin" if "sin_" in k["name"] else "cos": k for k in whole["ranks"][0]["kernels"]}
    assert {name: kernel["launches"] for name, kernel in kernels.items()} == {"sin": 2, "cos": 1}
    assert sum(kernel["ms"] for kernel in kernels.values()) == pytest.approx(whole["step_ms_mean"])
    part = one(chain, matrix, steps=5, bytes=1, timer={"kernels": "COS_kernel"})
    (cos,) = (kernel for kernel in part["ranks"][0]["kernels"] if "cos_" in kernel["name"])
    assert part["step_ms_mean"] == pytest.approx(cos["ms"]) and part.isna()["gb_per_s"]
