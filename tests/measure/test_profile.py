"""profile=true, and the reading and merging of traces."""

import gzip
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.measure import traces

from ..product import TINY


def events_in(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def span(name, start, length, cat="cpu_op", tid=1):
    return {"ph": "X", "cat": cat, "name": name, "ts": start, "dur": length, "pid": 0, "tid": tid}


def test_each_rank_has_a_trace_and_the_merged_one_has_them_all(product, device):
    rows = "[{model: gpt2-tiny, model.vocab_size: 256, strategy: ddp, world_size: 2, steps: 4},"
    rows += " {op: mm, shapes: [[64, 64, 64]], variants: [eager]}]"
    (product.folder / "s.yaml").write_text(f"include: {rows}")
    run = product.run("suite=s.yaml", "profile=true", device=device)
    model, operator = run.records
    own = []
    for rank in model["ranks"]:
        profile = rank["profile"]
        own.append(events_in(run.out / profile["trace"]))
        names = [event["name"] for event in own[-1] if event.get("cat") == "user_annotation"]
        assert [names.count(name) for name in ("step 3", "backward", "optimizer")] == [1, 3, 3]
        assert (
            len(rank["step_ms"]) == 4 and 0.5 < sum(row["share"] for row in profile["top"]) < 1.01
        )
        if device == "cuda":
            snapshot = pickle.loads((run.out / profile["memory_snapshot"]).read_bytes())
            assert any(entry["frames"] for entry in snapshot["device_traces"][0])
    merged = events_in(run.out / profile["merged_trace"])
    assert len(merged) == sum(map(len, own))
    assert len({event["pid"] for event in merged if event["name"] == "step 1"}) >= 2
    assert any(row["calls"] == 1 for row in operator["ranks"][0]["profile"]["top"])
    assert run.stdout.count("add up to") == 2


@pytest.mark.gpu
def test_running_out_of_memory_leaves_a_snapshot(product):
    logits = ("model.vocab_size=500000", "batch_size=20000", "seq_len=64")
    run = product.run(*TINY, *logits, "profile=true", device="cuda")
    (path,) = run.out.glob("profile/*/rank0.out_of_memory.pickle")
    assert run.record["status"] == "oom" and path.name in run.record["reason"]
    assert "oom" in {
        entry["action"] for entry in pickle.loads(path.read_bytes())["device_traces"][0]
    }


def test_an_operator_gets_only_its_own_time():
    events = [span("linear", 0, 100), span("t", 0, 10), span("mm", 20, 70), span("mm", 100, 30)]
    events += [span("barrier", -9, 5), span(traces.BARRIER, -1, 1, "user_annotation")]
    found = traces.top([*events, span("mm", 5, 20, tid=2)], steps=2, on_device=False)
    rows = [(row["name"], row["calls"], row["ms"]) for row in found["top"]]
    assert rows == [("mm", 1.5, 0.06), ("linear", 0.5, 0.01), ("t", 0.5, 0.005)]
    assert (found["total_ms"], found["busy_ms"]) == (0.075, 0.065)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 50), st.integers(1, 9))))
def test_kernels_add_up_and_overlap_is_told_apart(kernels):
    events = [span(*kernel, cat="kernel") for kernel in kernels] + [span("host", 0, 999)]
    found = traces.top(events, steps=1, on_device=True)
    busy = {tick for _, start, length in kernels for tick in range(start, start + length)}
    assert found["busy_ms"] == pytest.approx(len(busy) / 1e3)
    assert found["total_ms"] == pytest.approx(sum(length for *_, length in kernels) / 1e3)


def test_merging_sets_other_hosts_clocks_by_the_barrier(tmp_path):
    def trace(base_ns, barrier):
        arrow = {"ph": "s", "id": 7, "name": "flow", "pid": 0, "ts": barrier + 5}
        return {
            "baseTimeNanoseconds": base_ns,
            "traceEvents": [span(traces.BARRIER, barrier, 1), arrow],
        }

    ranks = [("a", trace(0, 100)), ("a", trace(50_000, 52)), ("b", trace(0, 9000))]
    traces.merge([*ranks, ("b", trace(0, 9003))], tmp_path / "all.gz")
    arrows = events_in(tmp_path / "all.gz")[1::2]
    assert [arrow["ts"] for arrow in arrows] == [105, 107, 105, 108]
    assert len({arrow["id"] for arrow in arrows}) == len({arrow["pid"] for arrow in arrows}) == 4


def test_a_merged_stream_has_no_overlapping_kernels(tmp_path):
    kernels = [span("a", 0, 10, "kernel"), span("b", 9, 5, "kernel"), span("c", 1, 50, "kernel", 2)]
    events = [*kernels, span(traces.BARRIER, 0, 1)]
    traces.merge([("host", {"traceEvents": events})], tmp_path / "all.gz")
    assert [event["dur"] for event in events_in(tmp_path / "all.gz")] == [8.998, 5, 50, 1]
