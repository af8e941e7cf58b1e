"""Rates, rooflines and the check against physics, from samples whose truth is known."""

import pytest

from orchestrator.benchmarks.operator.plan import plan_operator
from orchestrator.benchmarks.operator.summary import Context, results_of
from orchestrator.benchmarks.operator.table import COLUMNS, render_operators
from orchestrator.plan.request import read_config
from orchestrator.results.files import to_plain
from orchestrator.results.plan import Measured

from ..cases import gpu_ranks, machine


def result(words="", times=(1.0,), matrix_dtype=None, **fields):
    group = plan_operator(read_config(["op=mm", *words.split()], []), machine(gpus=1)).groups[0]
    (rank,) = gpu_ranks(list(times), **fields)
    measured = Measured(
        "eager", "ok", None, rank, None, "eager", matrix_dtype, cache_bytes=60 * 10**6
    )
    return results_of(group, [measured], Context("now", {"device": "NVIDIA H200"}))[0]


@pytest.mark.parametrize(
    ("matrix_dtype", "flops", "moved", "share"),
    [
        ("bfloat16", 4945 * 10**8, 48 * 10**7, 0.5),
        ("float8_e4m3fn", 4945 * 10**8, 48 * 10**7, 0.25),
        (None, 67 * 10**7, 24 * 10**8, 0.5),
        ("int32", 10**9, 10**6, None),
    ],
)
def test_the_roofline_is_the_nearer_limit(matrix_dtype, flops, moved, share):
    found = result(matrix_dtype=matrix_dtype, flops_per_step=flops, bytes_per_step=moved)
    assert found.summary.roofline_share == pytest.approx(share) and not found.warnings


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"bytes_per_step": 49 * 10**8}, "GB/s is above"),
        ({"bytes_per_step": 485 * 10**7}, None),
        ({"flops_per_step": 10**12, "matrix_dtype": "bfloat16"}, "TFLOP/s is above"),
        (
            {"throttle_reasons": ["power cap"], "sm_clock_mhz": 1400, "max_sm_clock_mhz": 1980},
            "throttled",
        ),
        ({"times": [1.0] * 10 + [1.2] * 5}, "drifted"),
        ({"times": [0.0]}, "nothing on the GPU"),
    ],
)
def test_warnings(fields, phrase):
    assert [phrase in text for text in result(**fields).warnings] == [True] * bool(phrase)


def test_host_time_gives_no_rate():
    assert result("timer=host", bytes_per_step=10**9).summary.gb_per_s is None


def test_all_metrics_fit_80_columns():
    kernels = [{"name": "\x1b[2J" + "k" * 300, "launches": 2.0, "ms": 0.5}]
    sizes = dict.fromkeys(("bytes_per_step", "extra_device_bytes", "extra_host_bytes"), 10**11)
    found = result(
        times=[12345.0] * 9,
        kernels=kernels,
        flops_per_step=10**9,
        end_to_end_ms=1e4,
        compile_s=3.0,
        **sizes,
    )
    text = render_operators([to_plain(found)], [*COLUMNS, "kernels"])
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert "12,345,000" in text and "3.00" in text and "2 x \\x1b[2Jkk" in text
