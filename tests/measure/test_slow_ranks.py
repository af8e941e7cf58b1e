"""Real ranks with known pauses. A sleep never ends early, so it bounds the figures from below."""

import statistics

import pytest

from ..product import PROBES

COMMON = (*PROBES, "world_size=2", "warmup=2")


@pytest.mark.parametrize(
    ("strategy", "rank", "in_backward"), [("ddp", 1, False), ("fsdp", 0, True)]
)
def test_a_slow_rank_sets_the_pace_and_is_named(product, device, strategy, rank, in_backward):
    probe = {"rank": rank, "action": "pause", "seconds": 0.2, "in_backward": in_backward}
    run = product.run(*COMMON, f"+strategy={strategy}", "steps=8", device=device, probe=probe)
    summary, ranks = run.summary, run.record["ranks"]
    assert summary["step_ms_mean"] >= 195
    assert summary["step_ms_mean"] == pytest.approx(
        max(statistics.mean(r["step_ms"]) for r in ranks)
    )
    assert summary["straggler_rank"] == rank and f"rank {rank}, which works" in run.stdout
    assert summary["straggler_excess_ms"] == pytest.approx(200, rel=0.25)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_equal_ranks_have_no_straggler(product, device, strategy):
    probe = {"base_seconds": 0.05}
    run = product.run(*COMMON, f"+strategy={strategy}", "steps=10", device=device, probe=probe)
    assert run.summary["straggler_rank"] is None
    assert ["straggler", "none"] in [line.split() for line in run.stdout.splitlines()]


@pytest.mark.parametrize(("strategy", "steps"), [("ddp", 10), ("fsdp", 25)])
def test_a_pause_in_every_fifth_step_counts_in_throughput(product, strategy, steps):
    probe = {"rank": 1, "action": "pause", "seconds": 0.5, "every": 5}
    summary = product.run(*COMMON, f"+strategy={strategy}", f"steps={steps}", probe=probe).summary
    # Whatever `steps` is, each carries a fifth of the pause on top of an ordinary one.
    assert summary["step_ms_mean"] >= 100
    assert summary["step_ms_mean"] - summary["step_ms_median"] == pytest.approx(100, rel=0.2)
    assert summary["tokens_per_s"] == pytest.approx(2 * 2 * 4 / summary["step_ms_mean"] * 1e3)
    assert summary["straggler_rank"] == 1


def test_a_slow_forward_stays_out_of_the_backward_phase(product, device):
    probe = {"rank": 1, "action": "pause", "seconds": 0.4}
    run = product.run(
        *COMMON, "+strategy=ddp", "phase=backward", "steps=4", device=device, probe=probe
    )
    assert run.summary["step_ms_median"] < 200
