"""The share of a step in which the GPU works."""

import pytest
import torch

from orchestrator.measure.gpu_busy import mean_inside

from ..benchmarks.model.test_feed import suite
from ..product import MODELS
from ..stored import codes_of


def test_only_samples_that_lie_wholly_inside_count():
    samples = [(900, 0), (1100, 10), (1300, 40), (1500, 60), (1700, 0)]
    assert mean_inside(samples[::-1], 1000, 1600) == 0.5
    assert mean_inside(samples, 1000, 1200) is None


@pytest.mark.gpu
@pytest.mark.alone
def test_the_share_is_the_profilers_and_a_model_that_sleeps_is_bound_by_the_host(product):
    points = [{"model": "gpt2", "batch_size": 16, "warmup": 2, "steps": 3, "profile": True}]
    points += [{"model": "file", "model.path": f"{MODELS / 'counted.py'}:sleeping", "steps": 3}]
    busy, idle = suite(product, points, "cuda").records
    shares = [record["summary"]["gpu_busy_share"] for record in (busy, idle)]
    if None in shares and torch.cuda.list_gpu_processes().count("process ") > 0:
        pytest.skip("other processes use the GPU")
    profile = busy["ranks"][0]["profile"]
    kernels = profile["busy_ms"] / busy["summary"]["step_ms_mean"]
    assert shares[0] == pytest.approx(kernels, abs=0.1) and shares[1] < 0.1
    assert ["host_bound" in codes_of(record) for record in (busy, idle)] == [False, True]
