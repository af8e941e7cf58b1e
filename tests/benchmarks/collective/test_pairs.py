"""Pairs in rounds, what explains the slow ones, and the verdict on each node."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.collective.pairs import culprits, rounds, tournament
from orchestrator.benchmarks.collective.summary import summarise_collective
from orchestrator.benchmarks.collective.verdict import find_faults
from orchestrator.benchmarks.collective.worker import transports_in

from ...cases import gpu_ranks
from .test_collectives import cases, cluster, summarised


@given(st.integers(1, 40))
def test_everyone_meets_everyone_once_and_nobody_twice_in_a_round(count):
    found = list(tournament(count))
    assert sorted(tuple(sorted(p)) for own in found for p in own) == list(
        itertools.combinations(range(count), 2)
    )
    assert all(len({*itertools.chain(*own)}) == count // 2 * 2 for own in found)


def blamed(nodes, per_node, most, is_bad):
    pairs = [tuple(sorted(own)) for each in rounds(nodes, per_node, most) for own in each]
    times = {pair: 3.0 if is_bad(*pair) else 1.0 for pair in pairs}
    node_of = [rank // per_node for rank in range(nodes * per_node)]
    return [own[:3] for own in culprits(times, node_of, lambda ms, usual, _: ms > 1.1 * usual)]


@pytest.mark.parametrize("seed", range(20))
def test_three_bad_nodes_of_128_are_found_in_four_rounds(seed):
    # Also neighbours, which meet each other.
    bad = set(random.Random(seed).sample(range(128 if seed % 2 else 6), 3))
    found = blamed(128, 1, 4, lambda *pair: bad & set(pair))
    assert sorted(found) == [("node", (node,), True) for node in sorted(bad)]


@pytest.mark.parametrize(
    ("is_bad", "expected"),
    [
        (lambda a, b: False, []),
        (lambda a, b: 5 in (a, b) and a // 4 != b // 4, [("rank", (5,), True)]),
        (lambda a, b: 5 in (a, b) and a // 4 == b // 4, [("rank", (5,), False)]),
        (lambda a, b: a // 4 == b // 4 == 2, [("node", (8, 9, 10, 11), False)]),
        (lambda a, b: (a, b) == (1, 9), [("link", (1, 9), True)]),
    ],
    ids=["healthy", "a NIC", "a GPU's NVLinks", "a node's switch", "a link"],
)
def test_the_smallest_cause_is_named(is_bad, expected):
    assert blamed(4, 4, None, is_bad) == expected


@pytest.mark.parametrize(("gb_per_s", "failing"), [(40, []), (20, [["n0"], ["n1"], ["n2"]])])
def test_a_uniformly_slow_fabric_fails_against_what_is_expected(gb_per_s, failing):
    (case,) = cases("collective=all_gather collective.span=pairs", cluster(3, 1))
    ms = 2**27 / gb_per_s / 1e6
    ranks = [
        own.replace(host=f"n{at}", group=0, pair_ms={str(n): ms for n in range(3) if n != at})
        for at, own in enumerate(gpu_ranks(*[[ms]] * 3))
    ]
    summary = summarise_collective(case, ranks, None)
    assert summary.bus_gb_per_s == pytest.approx(gb_per_s) and not find_faults(
        case, ranks, summary, {}
    )
    assert [own["hosts"] for own in find_faults(case, ranks, summary, {"inter": 48})] == failing


@pytest.mark.parametrize(
    ("way", "said"),
    [
        ("[send] via NET/IB/3/GDRDMA", ""),
        ("[send] via NET/IB/3", "GPUDirect RDMA is not in use"),
        ("via P2P/CUMEM", ""),
        ("via SHM/direct/direct", "through host memory"),
    ],
)
def test_a_slow_transport_is_warned_of(way, said):
    transports = sorted(transports_in(f"NCCL INFO Channel 00/0 : 7[7] -> 8[0] {way}\n"))
    text = summarised("collective=all_reduce sizes=[1MiB]", [1.0], [1.0], transports=transports)[1]
    assert transports and said in text and bool(text) == bool(said)


def test_an_odd_number_of_real_ranks_meets_in_pairs_and_only_a_gate_fails_the_run(product):
    words = ("+collective=all_reduce", "collective.span=pairs", "world_size=3", "sizes=[16MiB]")
    words += ("steps=2", "warmup=0", "network.intra_gb_per_s=1e6")
    runs = [product.run(*words, f"gate={gate}") for gate in ("false", "true")]
    assert [run.status for run in runs] == [0, 1] and all("FAIL" in run.stdout for run in runs)
    assert [sorted(rank["pair_ms"]) for rank in runs[0].record["ranks"]] == [
        ["1", "2"], ["0", "2"], ["0", "1"],
    ]  # fmt: skip
