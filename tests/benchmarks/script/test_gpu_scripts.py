"""Scripts on a GPU, where the host runs ahead of the work that it queues."""

import pytest

from ...product import ROOT

pytestmark = pytest.mark.gpu


def measure(product, arguments, *words):
    script = ROOT / "tests/scripts/on_gpu.py"
    run = product.run(f"script={script}", f"script_args={arguments}", "device=cuda", *words)
    assert run.status == 0, run.stdout + run.stderr
    print(run.stdout)
    return run.record["summary"]


def test_parts_are_the_gpus_time_and_hidden_loading_costs_nothing(product):
    summary = measure(product, "--kernel 50 --load 30", "steps=10", "warmup=3")
    assert summary["bound_by"] == "compute" and summary["data_wait_ms"] < 15
    assert summary["backward_ms"] > summary["forward_ms"] > 40
    assert (summary["padding_share"], summary["flops_per_step"]) == (0.25, 6 * 256 * 64**2)
    assert summary["mfu"] > 0 and summary["peak_allocated_bytes"] > 0


@pytest.mark.parametrize(("flag", "bound"), [("--load", "input"), ("--host", "host")])
def test_an_idle_gpu_under_cuda_graphs(product, flag, bound):
    summary = measure(product, f"--wrap graphs {flag} 100", "steps=10", "profile=true")
    assert summary["bound_by"] == bound and summary["flops_per_step"] == 6 * 256 * 64**2
    assert [summary[name] for name in ("graphs", "graph_breaks", "recompiles")] == [1, 0, 0]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_nccl_ranks_name_the_one_that_waits_for_input(product, wrap):
    summary = measure(product, f"--wrap {wrap} --load 300", "world_size=2", "steps=8", "warmup=2")
    assert (summary["straggler_rank"], summary["straggler_cause"]) == (1, "input")
    assert summary["mfu"] is None
