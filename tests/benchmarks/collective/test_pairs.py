"""Pairs in rounds, what explains the slow ones, and the verdict on each node."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.benchmarks.collective.pairs import culprits, rounds, tournament
from orchestrator.benchmarks.collective.plan import plan_collective, size_bytes
from orchestrator.benchmarks.collective.summary import summarise_collective
from orchestrator.benchmarks.collective.verdict import (
    comparison_warnings,
    find_faults,
    verdict_lines,
)
from orchestrator.benchmarks.collective.worker import transports_in
from orchestrator.plan.request import read_config
from orchestrator.results.files import to_plain

from ...cases import gpu_ranks
from ...stored import decoded, planned, printed
from .test_collectives import cases, cluster, summarised


@given(st.integers(1, 40))
def test_everyone_meets_everyone_once_and_nobody_twice_in_a_round(count):
    found = list(tournament(count))
    assert sorted(tuple(sorted(p)) for own in found for p in own) == list(
        itertools.combinations(range(count), 2)
    )
    assert all(len({*itertools.chain(*own)}) == count // 2 * 2 for own in found)


@pytest.mark.parametrize(
    ("nodes", "per_node", "count"), [(3, 1, 2), (4, 1, 1), (1, 3, 2), (5, 2, 3), (3, 3, 4)]
)
def test_one_round_leaves_no_rank_untested_within_its_node_or_between_nodes(nodes, per_node, count):
    found = list(rounds(nodes, per_node, 1))
    pairs = list(itertools.chain(*found))
    for between, members in ((False, per_node), (True, nodes)):
        met = {r for a, b in pairs if (a // per_node != b // per_node) == between for r in (a, b)}
        assert met == set(range(nodes * per_node) if members > 1 else ())
    assert len(found) == count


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


@pytest.mark.parametrize("nodes", range(4, 14))
def test_a_quarter_of_the_nodes_are_found_and_an_odd_number_takes_a_round_more(nodes):
    count = nodes // 4
    for bad in itertools.combinations(range(nodes), count):
        for most in (count + 1 + nodes % 2, None):
            found = blamed(nodes, 1, most, lambda *pair, bad=bad: {*bad} & {*pair})
            assert sorted(found) == [("node", (node,), True) for node in bad]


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


@pytest.mark.parametrize("per_node", [1, 8])
def test_one_bad_node_of_three_is_found(per_node):
    def is_bad(*pair):
        return {rank // per_node for rank in pair} in ({0, 1}, {1, 2})

    assert blamed(3, per_node, None, is_bad) == [("node", (*range(per_node, 2 * per_node),), True)]


def test_an_expected_bandwidth_is_compared_with_or_warned_of():
    words = "collective=all_gather collective.span=pairs device=cpu network=h100_ib400"
    (usual,), (small,) = (cases(f"{words} {more}", cluster(2, 1)) for more in ("", "sizes=[4MiB]"))
    ranks = [own.replace(device_uuid=None) for own in gpu_ranks([1.0], [1.0])]
    assert size_bytes(usual) == 2**24 and not [*comparison_warnings(usual, ranks, {"inter": 48})]
    (notice,) = comparison_warnings(small, ranks, {"inter": 48})
    assert notice.text.endswith("since sizes is below 16MiB.")


@pytest.mark.parametrize(
    ("network", "per_node", "gb_per_s"),
    [
        ("network=a100_efa", 1, 11.5),
        ("network=a100_efa", 8, 46 / 8),
        ("network=a100_efa network.inter_gb_per_s=23", 8, 92 / 8),
        ("network.inter_gb_per_s=50 network.node_gb_per_s=100", 8, 12.5),
        ("network=a100_efa network.inter_gb_per_s=23 network.node_gb_per_s=40", 8, 5),
        ("network.inter_gb_per_s=50", 8, 50),
    ],
)
def test_the_pairs_of_two_nodes_are_expected_to_share_their_nics(network, per_node, gb_per_s):
    config = read_config(f"collective=all_gather collective.span=pairs {network}".split())
    point = plan_collective(config, cluster(2, per_node))[1]
    assert point.expected["inter"] == pytest.approx(gb_per_s)


def on_nodes(words, wrong=(), nodes=3, **summary):
    """A record, in which the nodes in `wrong` got wrong values."""
    status = {"status": "incorrect", "failed_rank": min(wrong)} if wrong else {}
    (record,) = planned(words, global_batch_size=1, summary=summary, record=status)
    alone = "device" in words
    record["ranks"] = [
        record["ranks"][0]
        | {"rank": n, "host": f"n{n}", "group": n if alone else 0, "wrong_values": n in wrong}
        for n in range(nodes)
    ]
    return record


def verdict(*records):
    return " ".join(" ".join(verdict_lines(decoded(records))).split())


def judged(words, wrong=(), **summary):
    return verdict(on_nodes(words, wrong, **summary))


@pytest.mark.parametrize("status", ["skipped", "timeout"])
def test_a_node_whose_links_were_not_tested_does_not_pass(status):
    pairs = on_nodes("collective=all_gather collective.span=pairs", faults=[[]])
    for rank in pairs["ranks"]:
        rank["pair_ms"] = {str(n): 1.0 for n in range(3) if n != rank["rank"]}
    missed = on_nodes("collective=all_gather collective.span=pairs", nodes=0) | {"status": status}
    devices = on_nodes("collective=device_copy", (2,), faults=[[]])
    assert "n0 PASS n1 PASS n2 FAIL" in verdict(devices, pairs)
    assert "n0 PASS n1 PASS n2 FAIL" in verdict(devices)
    said = verdict(devices, missed)
    assert "PASS" not in said and said.count("INCOMPLETE") == 2
    assert "0 of 3 nodes passed. The links of 2 nodes were not tested." in said
    assert "n0 PASS" in verdict(on_nodes("collective=device_copy", nodes=1, faults=[[]]), missed)


def test_wrong_values_exclude_only_the_nodes_that_they_point_to():
    assert judged("collective=device_copy", (0, 2), faults=[[]]).endswith("--exclude=n0,n2")
    said = judged("collective=all_reduce collective.span=pairs", (0, 1, 2), faults=[[]])
    assert "FAIL: all_reduce gave wrong values on 3 nodes" in said and "exclude" not in said


def test_the_tables_of_a_sweep_name_what_tells_them_apart():
    sweep = (f"collective=all_reduce collective.span=pairs collective.rounds={n}" for n in (1, 2))
    lines = printed([planned(words, global_batch_size=1)[0] for words in sweep]).splitlines()
    assert [own for own in lines if own.startswith("with")] == [
        f"with    collective.rounds={n}" for n in (1, 2)
    ]


def test_the_burn_ins_of_several_sizes_say_which_they_are():
    sweep = (f"collective=all_reduce duration_s=60 sizes=[{n}MiB]" for n in (1, 2))
    records = [
        planned(own, global_batch_size=1, summary={"burn_in_windows": [20]}) for own in sweep
    ]
    rows = [own for own in printed([own[0] for own in records]).splitlines() if "burn-in" in own]
    assert rows == [f"burn-in {n} MiB bfloat16, 60 s in 20 windows: 0 findings" for n in (1, 2)]


def test_a_gate_that_judged_no_node_says_so():
    assert "gate=true judged no node" in judged("collective=all_reduce", gated=True)
    assert judged("collective=all_reduce") == ""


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
    ("launches", "said"),
    [
        ([5], "5.00 GB/s, where 48 are expected"),
        ([5, 9, 7], "7.00 GB/s, where 48 are expected (in 3 of 3 launches)"),
        ([5, 40, 9], "9.00 GB/s, where 48 are expected (in 2 of 3 launches)"),
        ([9, 5, 8, 7], "8.00 GB/s, where 48 are expected (in 4 of 4 launches)"),
        ([5, 40, 40], "n1 PASS"),
    ],
)
def test_a_failure_among_replicates_quotes_the_median_launch(launches, said):
    words, records = "collective=all_gather collective.span=pairs", []
    (case,) = cases(words, cluster(2, 1))
    for gb_per_s in launches:
        ms = 2**27 / gb_per_s / 1e6
        ranks = [
            own.replace(host=f"n{at}", group=0, pair_ms={str(1 - at): ms})
            for at, own in enumerate(gpu_ranks([ms], [ms]))
        ]
        faults = find_faults(case, ranks, summarise_collective(case, ranks, None), {"inter": 48})
        records.append(on_nodes(words, faults=[faults]) | {"ranks": to_plain(ranks)})
    assert f"{said} 2 of 2 nodes" in verdict(*records)
    crashed = on_nodes(words, nodes=0) | {"status": "timeout"}
    assert f"{said} 2 of 2 nodes" in verdict(*records, crashed)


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
