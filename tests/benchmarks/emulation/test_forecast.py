"""The arithmetic of forecasts, and the network that they start from."""

import csv
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.emulation.arithmetic import least_bytes, likely_bytes
from orchestrator.benchmarks.emulation.collective_model import Shape, collective_ms
from orchestrator.benchmarks.emulation.forecast import emulated_result
from orchestrator.benchmarks.emulation.links import Curve, Link, Links, links_of
from orchestrator.launch.supervisor import CaseReport, Task
from orchestrator.parallel.stages import schedule_ms
from orchestrator.results.plan import CaseGroup, Point
from scripts.benchmarks import published_runs

from ...cases import gpu_ranks, machine, plan
from ...product import ROOT
from ...stored import CPU_RUN, command, lines_of
from ...workloads.test_models import PACKAGES

LINKS = Links(intra=Link(400, 2), inter=Link(25, 10))
EMULATE = "model=llama-tiny strategy=fsdp emulate=true"


def message(kind, ranks, nodes, size=10**9, count=1, stride=1, once=False):
    return {
        "kind": kind,
        "ranks": ranks,
        "nodes": nodes,
        "bytes": size,
        "count": count,
        "stride": stride,
        "once": once,
    }


def message_ms(own, links):
    """As a plain ring."""
    return collective_ms(Shape(own["kind"], own["ranks"], own["nodes"]), own["bytes"], links, False)


@pytest.mark.parametrize(
    ("shape", "ms"),
    [
        (("all_gather", 8, 1), 7 / 8 / 0.4 + 7 * 0.002),
        (("all_reduce", 8, 1), 2 * (7 / 8 / 0.4 + 7 * 0.002)),
        # One port on each node, and then eight of them.
        (("reduce_scatter", 4, 4), 3 / 4 / 0.025 + 3 * 0.01),
        (("all_gather", 32, 4), 31 / 32 / 0.2 + 28 * 0.002 + 3 * 0.01),
        # So many ports that the links within a node are the limit.
        (("all_gather", 64, 2), 63 / 64 / 0.4 + 62 * 0.002 + 0.01),
        (("all_to_all", 16, 2), 0.5 / 0.025 + 0.012),
        (("send", 2, 2), 1 / 0.025 + 0.01),
        (("recv", 2, 1), 1 / 0.4 + 0.002),
    ],
)
def test_a_gigabyte(shape, ms):
    assert message_ms(message(*shape), LINKS) == pytest.approx(ms)


def test_a_measured_group_takes_its_measured_time():
    links = replace(LINKS, curves=(Curve("all_gather", 8, 1, (100, 300), (1.0, 2.0)),))
    times = [message_ms(message("all_gather", 8, 1, size), links) for size in (100, 200, 300, 900)]
    assert times == [1, 1.5, 2, 6] and message_ms(message("all_gather", 8, 1, 1), links) <= 1


def preset(name="h100_ib400", words=""):
    return links_of(
        plan(f"{EMULATE} world_size=16 network={name} {words}", machine(1)).case.emulation
    )


def test_nccl_reduces_in_trees_and_in_the_switch():
    def bus_gb_per_s(links):
        return 1.75 * 2**33 / collective_ms(Shape("all_reduce", 8, 1), 2**33, links) / 1e6

    # As 8 H100s and H200s measure it, with NVLS and without.
    assert bus_gb_per_s(preset()) == pytest.approx(475, rel=0.05)
    assert bus_gb_per_s(preset(words="network.nvls_efficiency=0")) == pytest.approx(355, rel=0.05)
    bucket = [
        collective_ms(Shape("all_reduce", n, n // 8), 25 * 2**20, preset()) for n in (256, 1024)
    ]
    assert bucket[0] < bucket[1] < 1.3 * bucket[0] < 1


@given(
    st.sampled_from(["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]),
    st.integers(1, 8),
    st.integers(2, 512),
    st.integers(1, 2**34),
)
def test_more_bytes_or_a_slower_port_never_save_time(kind, local, nodes, size):
    shape, links = Shape(kind, local * nodes, nodes), replace(LINKS, nvls_efficiency=0.85)
    ms = collective_ms(shape, size, links)
    assert 0 < ms <= collective_ms(shape, 2 * size, links)
    assert ms <= collective_ms(shape, size, replace(links, inter=Link(12, 10)))


def test_what_is_typed_changes_a_preset():
    slower = preset(words="network.inter_gb_per_s=24")
    assert (slower.inter, slower.intra) == (Link(24, preset().inter.latency_us), preset().intra)
    assert slower.node_gb_per_s == preset().node_gb_per_s / 2


@given(st.lists(st.floats(0.1, 100), min_size=1, max_size=8), st.integers(1, 20))
def test_the_schedule_is_that_of_a_simulated_pipeline(each_ms, micro_batches):
    free_at = [0.0] * len(each_ms)
    for _ in range(micro_batches):
        arrives_at = 0.0
        for stage, ms in enumerate(each_ms):
            arrives_at = free_at[stage] = max(arrives_at, free_at[stage]) + ms
    busy = [micro_batches * ms + 3 for ms in each_ms]
    assert schedule_ms(busy, [3] * len(busy), micro_batches) == pytest.approx(free_at[-1] + 3)


def forecast(case, stages):
    report = CaseReport(
        task=Task(Point(groups=(group := CaseGroup(case),)), group, None),
        started_at="now",
        environment={"cores": 8, "device": "NVIDIA H100"},
        ranks=stages,
    )
    return emulated_result(report).summary


@pytest.mark.parametrize(("compute_ms", "low", "high"), [(100, 100, 190), (10, 60, 100)])
def test_the_range_runs_from_full_overlap_to_none(compute_ms, low, high):
    words = "strategy=fsdp_tp world_size=4 batch_size=2 seq_len=10 network.intra_gb_per_s=50"
    case = plan(f"{EMULATE} {words}", machine(1)).case
    # 10 ms each. Two groups can be busy at once, and one group cannot.
    sent = [message("all_gather", 2, 1, count=4), message("reduce_scatter", 2, 1, count=2)]
    sent.append(message("all_gather", 2, 1, count=3, stride=2))
    work = {"tokens_per_step": 20, "flops_per_step": 989 * 10**9, "compute_ms": compute_ms}
    summary = forecast(case, gpu_ranks([compute_ms], collectives=sent, **work))
    assert summary.forecast_communication_ms == pytest.approx(90, rel=0.002)
    assert (summary.forecast_step_ms_low, summary.forecast_step_ms_high) == pytest.approx(
        (low, high), rel=0.002
    )
    assert summary.forecast_tokens_per_s_low == pytest.approx(40_000 / high, rel=0.002)
    assert summary.forecast_mfu_high == pytest.approx(0.5 / low, rel=0.002)


@pytest.mark.parametrize("tensor", [1, 2, 8])
def test_groups_side_by_side_share_the_nics_of_a_node(tensor):
    words = "world_size=16 network.intra_gb_per_s=400 network.inter_gb_per_s=50"
    case = plan(f"{EMULATE} {words} network.node_gb_per_s=10", machine(1)).case
    ranks = 16 // tensor
    sent = [message("all_gather", ranks, 2, stride=tensor)]
    summary = forecast(case, gpu_ranks([1.0], collectives=sent, compute_ms=1))
    # Each of the groups has its part of the 10 GB/s.
    ms = (ranks - 1) / ranks * 1e3 / (10 / tensor)
    assert summary.forecast_communication_ms == pytest.approx(ms, rel=0.002)


def test_gradients_that_are_reduced_once_do_not_fill_the_pipeline():
    words = "strategy=mesh strategy.pipeline=2 world_size=4 grad_accum=2 network.intra_gb_per_s=1"
    case = plan(f"{EMULATE} {words}", machine(1)).case
    sent = [message("all_reduce", 2, 1, once=True), message("send", 2, 1, 10**7, count=2)]
    first, last = gpu_ranks([20], [20], collectives=sent, compute_ms=20)
    summary = forecast(case, [first, last.replace(rank=2)])
    # Three slots of 10 ms of work and 10 ms of sending, and then a second.
    assert (summary.forecast_step_ms_low, summary.forecast_step_ms_high) == pytest.approx(
        (1000, 1060), rel=0.002
    )


@pytest.mark.parametrize(
    ("allocated", "reserved", "fit"), [(70, 75, "yes"), (70, 79, "tight"), (79, 79, "no")]
)
def test_the_fit_allows_for_the_context_and_nccl(allocated, reserved, fit):
    case = plan(f"{EMULATE} world_size=16 network=h100_ib400", machine(1)).case
    peaks = {"peak_allocated_bytes": allocated << 30, "peak_reserved_bytes": reserved << 30}
    summary = forecast(case, gpu_ranks([1.0], compute_ms=1, **peaks))
    assert (summary.forecast_fit, summary.forecast_memory_bytes / 2**30) == (fit, allocated + 1.5)


def test_arithmetic_rules_out_only_what_cannot_fit():
    def least_gib(words):
        words = f"model=llama3-70b emulate=true seq_len=8192 batch_size=1 {words}"
        return least_bytes(plan(words, machine(1)).case) / 2**30

    sharded = "strategy=fsdp world_size=256 precision=bf16-fsdp"
    # An H200 measured 28.85 GiB.
    assert 10 < least_gib(f"{sharded} checkpointing=full") < 28.85
    assert least_gib("strategy=fsdp world_size=2 checkpointing=full strategy.cpu_offload=true") < 20
    assert least_gib(sharded) > 80 and least_gib("strategy=ddp world_size=256") > 700


@pytest.mark.parametrize(("stages", "measured_gib"), [(1, 67.8), (2, 97.8), (4, 82.5), (8, 75.9)])
def test_the_likely_memory_is_near_what_an_h200_measured(stages, measured_gib):
    words = "model=llama3-70b emulate=true seq_len=8192 batch_size=1 strategy=mesh world_size=256"
    words += f" global_batch_size=512 strategy.tensor=4 strategy.pipeline={stages}"
    case = plan(f"{words} precision=bf16-fsdp executor=compile", machine(1)).case
    assert least_bytes(case) / 2**30 < measured_gib
    assert likely_bytes(case) / 2**30 == pytest.approx(measured_gib, rel=0.1)


def test_a_stage_is_likely_to_gather_only_its_own_experts():
    words = "model=mixtral-8x7b emulate=true seq_len=8192 batch_size=1 strategy=mesh world_size=256"
    case = plan(
        f"{words} strategy.expert=8 strategy.pipeline=2 precision=bf16-fsdp", machine(1)
    ).case
    # All experts of a stage alone are 42 GiB.
    assert likely_bytes(case) < least_bytes(case) + 42 * 2**30


def test_a_dry_run_says_what_a_search_will_take(capsys):
    words = "model=llama3-70b emulate=true world_size=256 network=h100_ib400 search=best"
    said = command(capsys, *words.split(), "search.budget_s=480", "seq_len=8192", "dry_run=true")
    assert (
        "at most 30 trials" in said.err and "up to 8 min" in said.err and "cannot fit" in said.err
    )


def test_a_dry_run_takes_the_size_from_the_degrees(capsys):
    words = "model=llama3-8b strategy=fsdp_tp strategy.shard=4 emulate=true network=h100_ib400"
    assert command(capsys, *words.split(), "search=best", "dry_run=true").status == 0


def test_every_published_run_can_be_planned():
    if not (table := ROOT.parent / "shared/data/published_runs.csv").exists():
        pytest.skip("the table of published runs is not part of the project")
    node = machine(1, versions=PACKAGES | {"torchao": "1"})
    for run in csv.DictReader(table.read_text().splitlines()):
        case = plan(" ".join(published_runs.words_for(run)), node).case
        data = int(run["replicate"]) * int(run["shard"])
        assert case.global_batch_size == data * int(run["micro_batch"]) * int(run["accumulation"])


def test_published_runs_are_compared_within_their_series():
    def row(name, gpus, real, forecast):
        run = {"id": name, "series": name[0], "gpus": gpus, "seq_len": "1"}
        return published_runs.Compared(run, real, forecast)

    rows = [row("a2", "64", 50, 110), row("a1", "8", 100, 200), row("b1", "8", 1, 9)]
    assert published_runs.relative_errors(rows) == {"a2": pytest.approx(0.1)}
    assert list(published_runs.ranked_rightly(rows)) == [True]


def measured(folder, links, shapes):
    """The results of collectives on a network that is exactly `links`."""
    stored = next(own for own in lines_of(CPU_RUN) if own["summary"]["bus_gb_per_s"])
    case, environment = stored["case"], stored["environment"]
    records = [
        stored | {
            "id": f"{kind}{ranks}{nodes}{size}",
            "case": case | {
                "device": "cuda", "world_size": 32,
                "workload_args": case["workload_args"] | message(kind, ranks, nodes),
            },
            "summary": {
                "bytes_per_step": size, "bus_gb_per_s": 1,
                "step_ms_mean": message_ms(message(kind, ranks, nodes, size), links),
            },
            "environment": environment | {"topology": environment["topology"] | {"nodes": 4}},
        }
        for kind, ranks, nodes in shapes
        for size in (2**10, 2**20, 2**30)
    ]  # fmt: skip
    (folder / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"{EMULATE} world_size=512 network.results={folder}"


@pytest.mark.parametrize(
    "across", [("all_gather", 4, 4), ("all_reduce", 32, 4), ("send_recv", 4, 4)]
)
def test_the_links_are_found_again_from_their_measurements(tmp_path, across):
    words = measured(
        tmp_path, LINKS, [("all_gather", 8, 1), (across[0].removesuffix("_recv"), *across[1:])]
    )
    file = tmp_path / "results.jsonl"
    file.write_text(file.read_text().replace('"send"', '"send_recv"'))
    emulation = plan(words, machine(1)).case.emulation
    links = links_of(emulation)
    assert emulation["ranks_per_node"] == 8 and len(links.curves) == 2
    for got, true in ((links.intra, LINKS.intra), (links.inter, LINKS.inter)):
        assert (got.gb_per_s, got.latency_us) == pytest.approx((true.gb_per_s, true.latency_us))
    faster = links_of(plan(f"{words} network.inter_gb_per_s=50", machine(1)).case.emulation)
    assert faster.inter.gb_per_s == 50 and [curve.nodes for curve in faster.curves] == [1]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("", "Add world_size=N"),
        ("strategy=single", "one rank of many"),
        ("world_size=16 network.intra_gb_per_s=300", "Add network.inter_gb_per_s"),
        ("world_size=16 network.inter_gb_per_s=50", "Add network.intra_gb_per_s"),
        ("world_size=8 network.intra_latency_us=5", "needs network.intra_gb_per_s"),
        ("world_size=8 network.results=nowhere", "Cannot read results from nowhere"),
        ("world_size=8 executor=compile executor.mode=reduce-overhead", "has to see inside a step"),
        ("world_size=8 search=best", "needs a forecast"),
        ("world_size=8 network.jitter=0.1", "needs a network"),
        ("world_size=8 network=h100_ib400 gpu_hour_price=2", "needs train_tokens"),
        ("emulate=false network=h100_ib400", "Add emulate=true"),
        ("emulate=false network.intra_gb_per_s=300", "Add emulate=true"),
    ],
)
def test_refusals(words, text):
    with pytest.raises(RequestError, match=re.escape(text)):
        plan(f"{EMULATE} {words}", machine(1))


def test_an_emulated_job_needs_one_device_and_has_an_id_of_its_own():
    real, emulated = (
        plan(f"{EMULATE} world_size=4 batch_size=1 warmup=1 steps=1 emulate={flag}", machine(1))
        for flag in ("false", "true")
    )
    assert (real.shared_device, emulated.shared_device, emulated.case.processes) == (True, False, 1)
    assert real.case.id != emulated.case.id and emulated.case.global_batch_size == 4
