"""Ranks that disagree on their collectives fail, with the module or collective on each side."""

import json

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.launch.blame import RankState
from orchestrator.launch.mismatch import disagreement
from orchestrator.measure import call_ring

from ..models.disagreeing import WAYS
from ..product import MODELS

REDUCES = "reached FSDP's reduce_scatter for layers."
SIDES = {
    "idle expert": (f"rank 0 {REDUCES}0.a;", f"rank 1 {REDUCES}0.b."),
    "late": (f"rank 0 {REDUCES}0.a;", f"rank 1 {REDUCES}0.b."),
    "dropped layer": ("0 reached FSDP's all_gather for layers.1.a", "all_gather for layers.2.a"),
    "frozen bias": (f"rank 0 {REDUCES}2.a;", f"rank 1 {REDUCES}2.a (1 tensor"),
    "own collective": ("rank 0 reached all", "rank 1 reached broadcast of 5 elements"),
}


def test_each_side_is_named(product, device):
    points = [{"seed": seed, "strategy": "fsdp"} for seed in range(len(WAYS))]
    limit = 8 if device == "cpu" else 25
    points[WAYS.index("own collective")] |= {"strategy": "ddp", "timeout_s": limit}
    points[WAYS.index("own collective")] |= {"strategy.find_unused_parameters": True}
    (product.folder / "ways.json").write_text(json.dumps({"include": points}))
    model = ("+model=file", f"model.path={MODELS / 'disagreeing.py'}", "model.blocks=Experts")
    words = ("suite=ways.json", *model, "world_size=2", "warmup=1", "steps=4")
    run = product.run(*words, device=device)
    assert run.status == 1 and run.by_seed[WAYS.index("none")]["status"] == "ok"
    for way, sides in SIDES.items():
        record = run.by_seed[WAYS.index(way)]
        assert record["status"] != "ok" and record["summary"]["step_ms_mean"] is None
        assert all(side in record["reason"] for side in sides), record["reason"]


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=2, max_size=5))
def test_ranks_that_are_only_behind_do_not_disagree(spans):
    calls = {
        rank: {"world": [(n, f"call {n}") for n in range(*span)], f"own {rank}": [(0, str(rank))]}
        for rank, span in enumerate(spans)
    }
    assert disagreement(calls, list(map(RankState, calls))) is None


def test_the_first_difference_counts_and_the_odd_rank_is_blamed():
    usual, odd = [(7, "a"), (8, "b"), (9, "c")], [(9, "y"), (8, "x")]
    calls = {rank: {"world": odd if rank == 2 else usual} for rank in range(4)}
    failure = disagreement(calls, [RankState(rank, host=f"node{rank // 2}") for rank in calls])
    assert failure.rank == 2
    assert "rank 2 on node1 reached x; ranks 0-1,3 on node0, node1 reached b." in failure.reason


def test_the_ring_keeps_the_latest_calls_and_the_checksum_all(tmp_path):
    rings = [call_ring.CallRing(tmp_path / name, 0) for name in "ab"]
    for ring, first in zip(rings, (b"one", b"other"), strict=True):
        for call in (first, *(b"%d" % number for number in range(call_ring.SLOTS))):
            ring.add(call)
    (kept,) = call_ring.read_ring(tmp_path / "a").values()
    assert sorted(kept) == [(n + 2, str(n)) for n in range(call_ring.SLOTS)]
    assert rings[0].checksum != rings[1].checksum
