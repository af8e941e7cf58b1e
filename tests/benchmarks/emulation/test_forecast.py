"""The arithmetic of forecasts, and the network that they start from."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.emulation.forecast import emulated_result, message_ms
from orchestrator.benchmarks.emulation.network import Curve, Link, Links, links_of
from orchestrator.launch.supervisor import CaseReport, Task
from orchestrator.parallel.stages import schedule_ms
from orchestrator.results.plan import CaseGroup, Point

from ...cases import gpu_ranks, machine, plan
from ...stored import CPU_RUN, lines_of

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
    times = [message_ms(message("all_gather", 8, 1, size), links) for size in (1, 200, 300, 900)]
    assert times == [1, 1.5, 2, 6]
    assert message_ms(message("all_gather", 4, 1, 1), links) == pytest.approx(0.006)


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
        environment={"cores": 8},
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
    assert summary.forecast_communication_ms == pytest.approx(90)
    assert (summary.forecast_step_ms_low, summary.forecast_step_ms_high) == pytest.approx(
        (low, high)
    )
    assert summary.forecast_tokens_per_s_low == pytest.approx(40_000 / high)
    assert summary.forecast_mfu_high == pytest.approx(0.5 / low)


def test_gradients_that_are_reduced_once_do_not_fill_the_pipeline():
    words = "strategy=mesh strategy.pipeline=2 world_size=4 grad_accum=2 network.intra_gb_per_s=1"
    case = plan(f"{EMULATE} {words}", machine(1)).case
    sent = [message("all_reduce", 2, 1, once=True), message("send", 2, 1, 10**7, count=2)]
    first, last = gpu_ranks([20], [20], collectives=sent, compute_ms=20)
    summary = forecast(case, [first, last.replace(rank=2)])
    # Three slots of 10 ms of work and 10 ms of sending, and then a second.
    assert (summary.forecast_step_ms_low, summary.forecast_step_ms_high) == pytest.approx(
        (1000, 1060)
    )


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
