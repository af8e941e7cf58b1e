"""Rates, rooflines and the check against physics, from samples with known answers."""

import pytest

from orchestrator.benchmarks.operator.summary import RunContext, results_of
from orchestrator.benchmarks.operator.table import COLUMNS
from orchestrator.launch.protocol import MeasuredVariant
from orchestrator.results.files import to_plain

from ...cases import gpu_ranks, machine, plan
from ...stored import launches, printed


def result(words="", times=(1.0,), matrix_dtype=None, **fields):
    group = plan(f"op=mm {words}", machine(gpus=1)).groups[0]
    (rank,) = gpu_ranks(list(times), **fields)
    measured = MeasuredVariant(
        "eager", "ok", None, rank, None, "eager", matrix_dtype, cache_bytes=60 * 10**6
    )
    environment = launches([1])[0]["environment"] | {"device": "NVIDIA H200"}
    return next(results_of(group, [measured], RunContext("now", environment)))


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
    ("fields", "expected"),
    [
        ({"bytes_per_step": 49 * 10**8}, ("above_peak", {"metric": "gb_per_s"})),
        ({"bytes_per_step": 485 * 10**7}, None),
        (
            {"flops_per_step": 10**12, "matrix_dtype": "bfloat16"},
            ("above_peak", {"metric": "tflops_per_s"}),
        ),
        (
            {"throttle_reasons": ["power cap"], "sm_clock_mhz": 1400, "max_sm_clock_mhz": 1980},
            ("throttled", {"reasons": ["power cap"]}),
        ),
        ({"times": [1.0] * 10 + [1.2] * 5}, ("drift", {"early_ms": 1.0, "late_ms": 1.2})),
        ({"times": [0.0]}, ("no_kernel", {})),
    ],
)
def test_warnings(fields, expected):
    found = [(notice.code, notice.fields) for notice in result(**fields).notices]
    assert found == ([expected] if expected else [])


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
    text = printed([to_plain(found)], [*COLUMNS, "kernels"])
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert "12,345,000" in text and "3.00" in text and "2 x \\x1b[2Jkk" in text
