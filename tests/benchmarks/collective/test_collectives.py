"""Collectives and the preflight suite, on real ranks."""

import os
import re
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.collective.plan import (
    CollectiveConfig,
    as_bytes,
    plan_collective,
    size_bytes,
)
from orchestrator.benchmarks.collective.summary import collective_warnings, summarise_collective
from orchestrator.launch.placement import Allocation, Member
from orchestrator.plan.request import read_config

from ...cases import gpu_ranks, machine, plan
from ...launch.test_nodes import by_hand, wait_for_leader
from ...product import ROOT
from ...stored import codes_of

# Of nccl-tests' PERFORMANCE.md, for four ranks.
FACTORS = {
    "all_reduce": 1.5, "all_gather": 0.75, "reduce_scatter": 0.75, "all_to_all": 0.75,
    "broadcast": 1, "send_recv": 1,
}  # fmt: skip
GATHER = read_config(["collective=all_gather"]).collective
SUITE = """
settings: {world_size: 4, warmup: 1, steps: 3, sizes: [1000, 8KiB]}
matrix: {collective: [all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, send_recv]}
include:
  - {collective: all_gather, collective.span: node}
  - {collective: all_gather, collective.span: across}
  - {collective: device_matmul}
"""


def test_two_nodes_of_two_ranks_with_a_slow_device_and_a_faulty_link(product, unforked):
    (product.folder / "all.yaml").write_text(SUITE)
    path = os.pathsep.join([str(ROOT / "tests/faults"), product.environ()["PYTHONPATH"]])
    words = ("suite=all.yaml", *by_hand())
    leader = product.start(*words, PYTHONPATH=path)
    wait_for_leader(leader)
    product.run(*words, PYTHONPATH=path)
    run = product.finish(leader)
    found = {}
    for record in run.records:
        own = record["case"]["workload_args"]
        found.setdefault((own["kind"], own["span"]), []).append(record)

    (wrong,) = [record for record in run.records if record["status"] != "ok"]
    assert run.status == 1 and wrong == found["broadcast", "world"][1]
    assert (wrong["status"], wrong["failed_rank"]) == ("incorrect", 3)
    assert wrong["reason"] == "Rank 3 had 1 wrong elements after the timed calls."
    assert [rank["wrong_values"] for rank in wrong["ranks"]] == [False, False, False, True]
    for kind, factor in FACTORS.items():
        record = found[kind, "world"][0]
        # Each rank's part is cut to a multiple of 16 bytes.
        size, summary = 960 if factor == 0.75 else 1000, record["summary"]
        seconds = max(statistics.mean(rank["step_ms"]) for rank in record["ranks"]) / 1e3
        assert summary["bytes_per_step"] == size and f"sizes=[{size}]" in record["arguments"]
        assert summary["gb_per_s"] == pytest.approx(size / seconds / 1e9)
        assert summary["bus_gb_per_s"] == pytest.approx(factor * size / seconds / 1e9)
        assert ("mostly_within_nodes" in codes_of(record)) == (kind != "all_to_all")
    for span, groups in (("node", [0, 0, 1, 1]), ("across", [0, 1, 0, 1])):
        record = found["all_gather", span][0]
        assert [rank["group"] for rank in record["ranks"]] == groups
        assert record["summary"]["bus_gb_per_s"] == pytest.approx(record["summary"]["gb_per_s"] / 2)
    assert 3 in found["matmul", "world"][0]["summary"]["slow_ranks"]
    assert re.search(r"rank 3 .* SLOW", run.stdout)

    emulated = f"model=gpt2 strategy=fsdp emulate=true world_size=64 network.results={run.out}"
    emulation = plan(emulated).case.emulation
    assert emulation["ranks_per_node"] == 2 and emulation["network"]["inter"]["gb_per_s"] > 0
    assert "goes only to 1,000 bytes" in plan(emulated).warnings[0]
    assert "measured on device=cpu, and not on cuda" in plan(emulated, machine(1)).warnings[-1]


@pytest.mark.gpu
def test_nccl_on_a_shared_gpu_is_checked_and_its_sockets_are_seen(product):
    import torch

    bystander = torch.ones(1, device="cuda:0")
    words = (
        "-m",
        f"collective={','.join(FACTORS)}",
        "sizes=[1000,4MiB]",
        "world_size=3",
        "steps=3",
    )
    run = product.run(*words, "dtypes=[bf16,fp32]", device="cuda", CUDA_VISIBLE_DEVICES="0")
    assert run.status == 0 and len(run.records) == 24 and bystander.item()
    for record in run.records:
        assert record["shared_device"] and {"nccl_sockets", "gpu_in_use"} <= set(codes_of(record))
    with pytest.raises(RequestError, match="only ranks that shared a GPU"):
        plan(f"model=gpt2 strategy=ddp emulate=true world_size=8 network.results={run.out}")


def cluster(nodes, gpus):
    return Allocation(tuple(Member(number, machine(gpus)) for number in range(nodes)))


def cases(words, on):
    return [group.case for group in plan_collective(read_config(words.split()), on)[1].groups]


def summarised(words, *step_ms, **fields):
    (case,) = cases(words, cluster(1, len(step_ms)))
    ranks = [rank.replace(group=rank.rank) for rank in gpu_ranks(*step_ms, **fields)]
    summary = summarise_collective(case, ranks, None)
    return summary, " ".join(own.text for own in collective_warnings(case, ranks, summary, 64))


def test_slow_devices_are_named_also_when_all_are_slow():
    summary, text = summarised(
        "collective=device_matmul", [1.5], [1.8], [1.55], [1.75], gpu_processes=1
    )
    assert summary.tflops_per_s_per_device == pytest.approx(2 * 8192**3 / 1.8e9)
    assert summary.slow_ranks == [1, 3] and text == "Slower than the rest: ranks 1,3 on node."
    summary, text = summarised("collective=device_copy", [1.0], [1.0], gpu_processes=2)
    assert summary.gb_per_s == pytest.approx(2**31 / 1e6) and summary.slow_ranks == []
    assert "only 45% of its data sheet's" in text and "Another process" in text


@given(st.integers(1, 1000), st.sampled_from(["", "B", "k", "KiB", "kB", "M", " MiB", "MB", "GiB"]))
def test_sizes(count, unit):
    factors = {"k": 2**10, "KiB": 2**10, "kB": 1000, "M": 2**20, " MiB": 2**20, "MB": 10**6}
    assert as_bytes(f"{count}{unit}") == count * (factors | {"GiB": 2**30}).get(unit, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sizes=[1XB]", "takes 1 byte to"),
        ("sizes=[0]", "takes 1 byte to"),
        ("sizes=[]", "empty list"),
        ("world_size=1", "two ranks or more"),
        ("collective.span=across world_size=8", "needs two nodes"),
        ("collective.span=node world_size=12", "same number of ranks on every node"),
        ("batch_size=4", "only for models"),
        ("strategy=ddp", "does not apply to a collective"),
        ("model=gpt2", "Choose one of the two"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(RequestError, match=message):
        cases(f"collective=all_reduce {words}", cluster(2, 8))


@given(st.integers(2, 48), st.integers(2**10, 2**30), st.sampled_from(["bfloat16", "float32"]))
def test_each_ranks_part_is_aligned_as_in_nccl_tests(ranks, size, dtype):
    config = CollectiveConfig(
        collective=GATHER, world_size=ranks, sizes=(str(size),), dtypes=(dtype,)
    )
    (group,) = plan_collective(config, cluster(6, 8))[1].groups
    assert size_bytes(group.case) == size // ranks // 16 * 16 * ranks
