"""Models that get other batches in every step."""

import json
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import orchestrator
from orchestrator.workloads.base import BuildRequest
from orchestrator.workloads.models.specs import Gpt2Spec, HfSpec, ResNetSpec

from ...cases import plan
from ...product import MODELS
from ...stored import codes_of

TINY = {"model": "gpt2-tiny", "seq_len": 16, "batch_size": 2, "warmup": 1, "steps": 3}


def suite(product, points, device="cpu"):
    """Its records are in the order of the points."""
    (product.folder / "suite.json").write_text(json.dumps({"include": points}))
    run = product.run("suite=suite.json", device=device)
    assert len(run.records) == len(points), run.stdout + run.stderr
    planned = [case["id"] for case in json.loads((run.out / "plan.json").read_text())["cases"]]
    records = sorted(run.records, key=lambda record: planned.index(record["id"]))
    return SimpleNamespace(**vars(run) | {"records": records})


def from_file(function, **settings):
    return {"model": "file", "model.path": f"{MODELS / 'counted.py'}:{function}"} | settings


def test_a_loader_feeds_every_strategy_and_its_slow_rank_is_named(product):
    each = {"batch_size": 2, "grad_accum": 2, "world_size": 2, "warmup": 1, "steps": 4}
    points = [from_file("loaded", strategy=name, **each) for name in ("ddp", "fsdp", "fsdp1")]
    points += [from_file("growing", warmup=1, steps=steps, profile=True) for steps in (3, 4)]
    run = suite(product, points)
    *loaded, growing, short = run.records
    losses = [record["summary"]["final_loss"] for record in loaded]
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-5)
    for record in loaded:
        assert [rank["tokens_per_step"] for rank in record["ranks"]] == [8, 8]
        assert record["summary"]["padding_share"] == 0.75
        assert record["summary"]["data_wait_ms"] > 100
        assert record["ranks"][0]["final_loss"] != record["ranks"][1]["final_loss"]
    summary = loaded[0]["summary"]
    assert (summary["straggler_rank"], summary["straggler_cause"]) == (1, "input")
    (rank,) = growing["ranks"]
    assert (rank["tokens_per_step"], rank["flops_per_step"]) == (2 * 4, 2 * 4 * 6 * 16)
    assert "flops_vary" in codes_of(growing) and rank["profile"]
    assert "The batches ran out after 5, and 6 are needed" in short["reason"]
    assert orchestrator.load(run.out, "samples")["data_wait_ms"].notna().all()


def test_a_short_sequence_before_the_batch_is_not_taken_for_it(product):
    each = from_file("sequence_first", batch_size=4, warmup=1, steps=2)
    records = suite(product, [each | {"seq_len": length} for length in (2, 8)]).records
    counts = [
        (r["ranks"][0]["samples_per_step"], r["ranks"][0]["tokens_per_step"]) for r in records
    ]
    assert counts == [(4, 8), (4, 32)]


def test_fresh_batches_are_the_same_under_every_layout(product):
    fresh = TINY | {"model.fresh_batches": True, "grad_accum": 2}
    points = [fresh | {"model.fresh_batches": False}, fresh]
    points += [fresh | {"executor": "compile", "executor.backend": "aot_eager"}]
    points += [fresh | {"strategy": name, "world_size": 2} for name in ("tp", "pp")]
    records = suite(product, points).records
    fixed, *losses = (record["summary"]["final_loss"] for record in records)
    assert losses == pytest.approx(losses[:1] * 4, rel=1e-4) and fixed < losses[0] - 0.01
    assert len({record["summary"]["flops_per_step"] for record in records}) == 1


def test_varying_lengths_are_counted_one_by_one(product):
    points = [TINY | {"model.min_seq_len": 4, "phase": phase} for phase in ("train", "backward")]
    train, backward = suite(product, points).records
    spec = Gpt2Spec(**train["case"]["workload_args"])
    stream = spec.build(BuildRequest(torch.device("cpu"), torch.float32, 2, 16, 0)).stream
    lengths = [next(stream).args[0].shape[1] for _ in range(4)][1:]
    flops = [spec.anatomy.flops("whole", 2, length).of_phase("train") for length in lengths]
    assert len(set(lengths)) > 1 and train["summary"]["flops_per_step"] == round(fmean(flops))
    for record in (train, backward):
        assert record["ranks"][0]["tokens_per_step"] == pytest.approx(2 * fmean(lengths))
    assert backward["summary"]["data_wait_ms"] is None


def test_other_families_draw_fresh_batches(tmp_path):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"} | sizes))
    spec = HfSpec(id=str(tmp_path), min_seq_len=2)
    long, short = (
        spec.build(BuildRequest(torch.device("cpu"), torch.float32, 2, n, 0)) for n in (16, 7)
    )
    assert short.batches[0].kwargs["labels"].shape == (2, 7)
    assert len({next(long.stream).kwargs["labels"].shape for _ in range(9)}) > 1
    spec = ResNetSpec(stages=(1,), width=2, image_size=32, fresh_batches=True)
    model = spec.build(BuildRequest(torch.device("cpu"), torch.float32, 2, None, 0))
    first, second = (next(model.stream).args[0] for _ in range(2))
    assert first.stride() == model.batches[0].args[0].stride() and not torch.equal(first, second)


@pytest.mark.gpu
def test_a_cuda_graph_reads_each_new_batch(product):
    fresh = TINY | {"model.fresh_batches": True, "precision": "fp32"}
    points = [fresh, fresh | {"executor": "cudagraphs"}, from_file("loaded", batch_size=2)]
    points += [from_file("growing", executor="cudagraphs")]
    eager, graphed, loaded, growing = suite(product, points, "cuda").records
    loss = pytest.approx(eager["summary"]["final_loss"], rel=1e-4)
    assert graphed["summary"]["final_loss"] == loss and loaded["summary"]["padding_share"] == 0.75
    assert "needs batches of one shape" in growing["reason"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.fresh_batches=true model.part=mlp", "has one fixed input"),
        ("model.min_seq_len=17 seq_len=16", "is more than seq_len=16"),
        ("model.min_seq_len=8 strategy=tp", "need sequences of one length"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(orchestrator.RequestError, match=message):
        plan(f"model=gpt2-tiny {words}")
