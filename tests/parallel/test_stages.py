"""Which blocks a stage gets, and how long its rank waits."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.parallel import stages
from orchestrator.workloads.base import StageCosts
from scripts.benchmarks import bubble

from ..benchmarks.model.test_feed import suite
from ..stored import codes_of


@given(st.integers(2, 4), st.integers(0, 8), st.floats(0, 2), st.floats(0, 6))
def test_no_other_cut_has_a_faster_slowest_stage(count, more, entry, exit):
    blocks, costs = count - 2 + more, StageCosts(entry=entry, exit=exit)
    cuts = itertools.product(range(blocks + 1), repeat=count)
    allowed = [list(cut) for cut in cuts if sum(cut) == blocks and all(cut[1:-1])]
    found = stages.by_cost(blocks, count, costs)
    assert found in allowed
    best = min(max(stages.stage_loads(cut, costs)) for cut in allowed)
    assert max(stages.stage_loads(found, costs)) == pytest.approx(best)


@given(st.integers(2, 16), st.integers(0, 200))
def test_equal_stages_differ_by_at_most_a_block_and_cover_the_model(count, more):
    counts = stages.by_blocks(count + more, count)
    assert max(counts) - min(counts) <= 1 and counts[-1] == min(counts)
    assert list(itertools.chain(*stages.block_ranges(counts))) == list(range(count + more))


def test_a_large_head_is_warned_of_and_then_gets_fewer_blocks(product):
    each = {"model": "llama-tiny", "model.layers": 4, "model.vocab_size": 2048, "seq_len": 64}
    each |= {"strategy": "pp", "world_size": 2, "batch_size": 16, "warmup": 0, "steps": 1}
    run = suite(product, [each | {"strategy.balance": way} for way in ("blocks", "cost")])
    cuts = [[rank["stage_blocks"] for rank in record["ranks"]] for record in run.records]
    assert cuts == [[[2], [2]], [[3], [1]]]
    assert ["unbalanced_stages" in codes_of(record) for record in run.records] == [True, False]


def test_the_bubble_of_stages_that_sleep_is_what_their_passes_leave_of_a_step(tmp_path):
    for row in bubble.measure([(2, 2)], tmp_path, pass_ms=20, steps=1):
        # A sleep never ends early. How much longer anything takes is up to the host.
        assert row.step_ms > 3 * 20 * 2 * 2 / (1 - row.formula)
        assert 0 < row.measured < 1 - 3 * 20 * 2 * 2 / row.step_ms
