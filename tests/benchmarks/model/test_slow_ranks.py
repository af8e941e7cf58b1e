"""Real ranks with known pauses. A sleep never ends early, so it bounds the metrics from below.

A busy host may lengthen any step. So what must stay out of a metric is compared with the quickest.
"""

import random
import statistics

import pytest
import yaml

from scripts.benchmarks import stragglers

from ...conftest import DEVICES
from ...product import PROBES, ROOT, Product
from ...stored import printed
from .test_feed import suite

pytestmark = pytest.mark.alone
FIFTH = {"rank": 1, "action": "pause", "seconds": 0.5, "every": 5}
# For each: the settings, and what the model does.
CASES = {
    "slow 1": (
        {"strategy": "ddp", "steps": 8, "breakdown": True},
        {"rank": 1, "action": "pause", "seconds": 0.3},
    ),
    "slow 0": (
        {"strategy": "fsdp", "steps": 8, "breakdown": True},
        {"rank": 0, "action": "pause", "seconds": 0.3, "in_backward": True},
    ),
    # Long steps, since a lag counts from a share of the step on.
    "equal ddp": ({"strategy": "ddp", "steps": 10}, {"base_seconds": 0.3}),
    "equal fsdp": ({"strategy": "fsdp", "steps": 10}, {"base_seconds": 0.3}),
    "fifth of 10": ({"strategy": "ddp", "steps": 10}, FIFTH),
    "fifth of 25": ({"strategy": "fsdp", "steps": 25}, FIFTH),
    "slow forward": (
        {"strategy": "ddp", "steps": 4, "phase": "backward"},
        {"rank": 1, "action": "pause", "seconds": 0.4},
    ),
}


@pytest.fixture(scope="module", params=DEVICES)
def records(request, tmp_path_factory):
    product = Product(tmp_path_factory.mktemp("slow"))
    points = [settings | {"seed": seed} for seed, (settings, _) in enumerate(CASES.values())]
    (product.folder / "suite.yaml").write_text(yaml.safe_dump({"include": points}))
    probe = {"seeds": {seed: probe for seed, (_, probe) in enumerate(CASES.values())}}
    words = ("suite=suite.yaml", *PROBES, "world_size=2", "warmup=2")
    run = product.run(*words, device=request.param, probe=probe)
    assert run.status == 0, run.stdout + run.stderr
    return {name: run.by_seed[seed] for seed, name in enumerate(CASES)}


def work_ms(rank):
    return [step - wait for step, wait in zip(rank["step_ms"], rank["wait_ms"], strict=True)]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_slow_rank_sets_the_pace_and_is_named(records, rank):
    record = records[f"slow {rank}"]
    summary, means = record["summary"], [statistics.mean(r["step_ms"]) for r in record["ranks"]]
    assert summary["step_ms_mean"] >= 295 and summary["step_ms_mean"] == pytest.approx(max(means))
    slow, other = (work_ms(record["ranks"][number]) for number in (rank, 1 - rank))
    assert statistics.mean(slow) >= 225 > min(other)
    excess_ms = statistics.mean(slow) - statistics.mean(other)
    assert summary["straggler_excess_ms"] == pytest.approx(excess_ms)
    assert record["ranks"][rank][("backward_ms", "forward_ms")[rank]] >= 225
    assert summary["straggler_rank"] == rank
    # A sleep on the host leaves a GPU idle.
    does = "works" if record["case"]["device"] == "cpu" else "waits for its host"
    assert f"rank {rank}, which {does}" in printed([record])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_equal_ranks_have_no_straggler(records, strategy):
    assert records[f"equal {strategy}"]["summary"]["straggler_rank"] is None
    lines = printed([records[f"equal {strategy}"]]).splitlines()
    assert ["straggler", "none"] in [line.split() for line in lines]


@pytest.mark.parametrize("steps", [10, 25])
def test_a_pause_in_every_fifth_step_counts_in_throughput(records, steps):
    record = records[f"fifth of {steps}"]
    summary = record["summary"]
    if records["slow 0"]["shared_device"]:
        pytest.skip("ranks that take turns on one GPU hide part of a pause")
    # Whatever `steps` is, each carries a fifth of the pause on top of an ordinary one.
    assert summary["step_ms_mean"] >= 100
    paced = record["ranks"][summary["pace_rank"]]["step_ms"]
    assert len(paced) == steps and min(paced) < 400 <= sorted(paced)[-steps // 5]
    assert summary["step_ms_mean"] == pytest.approx(statistics.mean(paced))
    assert summary["step_ms_median"] == pytest.approx(statistics.median(paced))
    assert summary["tokens_per_s"] == pytest.approx(2 * 2 * 4 / summary["step_ms_mean"] * 1e3)
    assert summary["straggler_rank"] == 1


def test_a_slow_forward_stays_out_of_the_backward_phase(records):
    assert all(min(rank["step_ms"]) < 300 for rank in records["slow forward"]["ranks"])


@pytest.mark.parametrize("layout", ["fsdp_tp", "pp"])
def test_a_slow_rank_is_named_where_waits_are_not_seen(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(stragglers, "SLOWER", 0.6)
    (_, healthy), (slow, named) = stragglers.trials(layout, 1, tmp_path / "out")
    assert healthy is None and named == slow is not None


@pytest.mark.gpu
def test_a_slow_gpu_is_named_under_cuda_graphs_and_context_parallelism(product, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts/benchmarks/slow_rank"), prepend=":")
    monkeypatch.setenv("SLEEPS_MS", "0 250")
    each = {"model": "llama-tiny", "model.layers": 1, "seq_len": 256, "batch_size": 1, "seed": 1}
    each |= {"world_size": 2, "warmup": 1, "steps": 4, "check": False}
    points = [{"strategy": name, "executor": "cudagraphs"} for name in ("ddp", "fsdp", "tp")]
    run = suite(product, [each | own for own in (*points, {"strategy": "cp"})], "cuda")
    named = [record["summary"]["straggler_rank"] for record in run.records]
    assert named == [random.Random(1).randrange(2)] * 4, run.stdout
