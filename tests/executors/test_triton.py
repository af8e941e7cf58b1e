"""executor=triton on whole models, each compared with eager by the product's own check."""

import gc
import json
import os

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.errors import RequestError
from orchestrator.executors.triton_builtin import Fuser
from orchestrator.parallel.activation_checkpoint import apply_checkpointing
from orchestrator.parallel.mesh import emulated_world
from orchestrator.workloads.kernels import adamw, linear
from orchestrator.workloads.kernels.attention import is_faster
from orchestrator.workloads.models import decoder, gpt2
from orchestrator.workloads.models.specs import FAMILIES

from ..cases import machine, plan
from ..product import ROOT, TINY
from ..stored import codes_of, command
from .test_executors import checked

SIZES = {"model.layers": 2, "model.width": 32, "model.heads": 2, "model.vocab_size": 96}
GPT2 = {"model": "gpt2-tiny", **SIZES}
LLAMA = {"model": "llama-tiny", **SIZES, "model.kv_heads": 1, "model.mlp_width": 48}
# Heads of the one size that the attention kernel takes.
GPT2_64 = GPT2 | {"model.layers": 1, "model.width": 64, "model.heads": 1}
LLAMA_64 = LLAMA | {"model.layers": 1, "model.width": 128}
HF = {"model": "hf", "model.id": str(ROOT / "conf/suite/smoke_files/config.json")}
ALL = {"norm", "activation", "rope", "loss", "linear"}


def run_rows(product, device, *rows, **settings):
    common = {"executor": "triton", "precision": "bf16-mixed", "warmup": 1, "steps": 1}
    common |= {"batch_size": 2, "seq_len": 4 if device == "cpu" else 256}
    suite = {
        "settings": common | settings,
        "include": [row | {"seed": seed} for seed, row in enumerate(rows)],
    }
    (product.folder / "rows.yaml").write_text(json.dumps(suite))
    variables = {"TRITON_INTERPRET": str(int(device == "cpu"))}
    if device == "cpu":
        path = [str(ROOT / "tests/interpreting"), product.environ()["PYTHONPATH"]]
        variables["PYTHONPATH"] = os.pathsep.join(path)
    run = product.run("suite=rows.yaml", device=device, **variables)
    assert [record["status"] for record in checked(run)] == ["ok"] * len(rows), run.stdout
    return [run.by_seed[seed] for seed in range(len(rows))]


def replaced(records):
    return [record["ranks"][0]["executor_stats"] for record in records]


def test_on_one_rank(product, device):
    part = LLAMA | {"model.part": "qkv_rope", "phase": "forward_backward"}
    *records, idle = run_rows(product, device, GPT2, LLAMA, HF, part, part | {"model.part": "sdpa"})
    assert replaced([idle]) == [None] and "executor_idle" in codes_of(idle)
    gpt2, llama, hf, heads = replaced(records)
    assert gpt2 == {"norm": 5, "activation": 2, "loss": 1, "linear": 8}
    assert llama == {"norm": 5, "activation": 2, "rope": 2, "loss": 1, "linear": 8}
    assert hf == {"norm": 5, "activation": 2, "rope": 2, "loss": 1}
    assert heads["rope"] == 1
    for record in records:
        assert record["interpreted"] == (device == "cpu")
        metrics = {name for name, value in record["summary"].items() if value is not None}
        assert (metrics <= {"parameters", "final_loss"}) == record["interpreted"]
        assert len(record["ranks"][0]["warmup_losses"] or ()) == 2 * (record is not records[-1])
        assert bool(record["ranks"][0]["step_ms"]) != record["interpreted"]


def test_on_two_ranks(product, device):
    short = {"model.layers": 1} if device == "cpu" else {}
    rows = (
        GPT2 | short | {"strategy": "fsdp", "checkpointing": "selective"},
        LLAMA | short | {"strategy": "ddp", "grad_accum": 2},
        LLAMA | {"strategy": "pp", "executor.kernels": ["loss"]},
    )
    records = run_rows(product, device, *rows, world_size=2)
    assert [set(stats or ()) for stats in replaced(records)] == [ALL - {"rope"}, ALL, set()]
    # The first stage runs no kernel, and waits for the one that does.
    assert bool(records[2]["ranks"][0]["step_ms"]) == (device == "cuda")


@pytest.mark.parametrize(
    ("model", "more", "count"),
    [
        (GPT2, "", 9),
        (LLAMA, "grad_accum=2 checkpointing=full model.tied=true", 15),
        (GPT2_64, "", 5),
        (LLAMA_64, "", 8),
    ],
)
def test_training_with_copies_follows_eager(kernel_device, monkeypatch, model, more, count):
    monkeypatch.setattr(adamw, "LARGE", 512)
    words = " ".join(f"{key}={value}" for key, value in model.items())
    words += f" {more} batch_size=2 seq_len=8 lr={0.32 / model['model.width']} precision=bf16-mixed"
    runs = []
    with emulated_world(0, 1, torch.device(kernel_device)) as world:
        for executor in ("eager", "triton"):
            case = plan(f"{words} executor={executor}", machine(1)).case.replace(
                device=kernel_device
            )
            passes = Passes(parallelise(build_model(case, world), case, world), case)
            step = make_step(passes, world)
            passes.accumulate()
            gradients = [weight.grad.float() for weight in passes.parallel.plain.parameters()]
            passes.clear_gradients()
            runs.append((gradients, [step.run().item() for _ in range(3)]))
    (gradients, losses), (own_gradients, own_losses) = runs
    assert own_losses == pytest.approx(losses, rel=2e-3) and losses[2] < 0.9 * losses[0]
    for own, true in zip(own_gradients, gradients, strict=True):
        assert (own - true).norm() < 0.03 * true.norm()
    stats = passes.parallel.hooks.stats()
    assert stats["copies"] == count and ("rope" in stats) == (model in (LLAMA, LLAMA_64))
    assert ("attention" in stats) == (model in (GPT2_64, LLAMA_64) and is_faster(64, kernel_device))
    for weight, copy in passes.optimizer.copies.items():
        assert torch.equal(copy, weight.bfloat16())


@pytest.mark.parametrize(
    ("words", "taken"),
    [
        ("model=llama3-1b", True),
        ("model=gpt2 precision=bf16", True),
        ("model=gpt2 model.dropout=0.1", False),
        ("model=llama3-8b", False),
        ("model=llama3-1b model.rope_share=0.25", False),
        ("model=llama3-1b precision=bf16", False),
    ],
)
def test_attention_stays_torchs_where_the_kernel_does_not_fit(kernel_device, words, taken):
    words += " executor=triton" + " precision=bf16-mixed" * ("precision" not in words)
    case = plan(words, machine(1)).case.replace(device=kernel_device)
    spec = FAMILIES[case.workload_args["family"]](**case.workload_args)
    with torch.device("meta"):
        module = (gpt2 if "gpt2" in words else decoder).Attention(spec)
    places = Fuser(case.executor_args["kernels"], case).apply(module)
    assert places["attention"] == (taken and is_faster(64, kernel_device))


def test_a_norm_returns_the_dtype_of_torchs(kernel_device):
    case = plan("model=llama-tiny executor=triton", machine(1)).case
    x = torch.ones(2, 8, dtype=torch.bfloat16, device=kernel_device)
    for kind in (torch.nn.LayerNorm, torch.nn.RMSNorm):
        plain, patched = (kind(8, device=kernel_device) for _ in range(2))
        assert Fuser(["norm"], case.replace(device=kernel_device)).apply(patched) == {"norm": 1}
        with torch.autocast(kernel_device, torch.bfloat16):
            assert patched(x).dtype == plain(x).dtype


def test_selective_checkpointing_keeps_no_copy_of_the_weights(device):
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.__name__.startswith("join"):
                made.append(StorageWeakRef(result.untyped_storage()))
            return result

    layer = torch.nn.Linear(8, 8, device=device)
    layer.forward = lambda x: linear.linear(x, [layer.weight], None).sin()
    apply_checkpointing(layer, [layer], "selective")
    with Watch(), torch.autocast(device, torch.bfloat16):
        out = layer(torch.ones(2, 8, device=device, requires_grad=True))
    gc.collect()
    assert [storage.expired() for storage in made] == [True, False]
    out.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"executor.compile": True},
        {"executor.cudagraphs": True},
        {"executor.compile": True, "executor.cudagraphs": True},
        {"executor.compile": True, "strategy": "ddp", "world_size": 2},
        {"executor.compile": True, "strategy": "fsdp", "world_size": 2},
        {"checkpointing": "full", "precision": "fp16-mixed"},
        {"precision": "bf16", "strategy": "pp", "world_size": 2},
    ],
    ids=lambda settings: " ".join(f"{key}={value}" for key, value in settings.items()),
)
def test_with_the_rest_of_the_product(product, settings):
    # Wide enough for the optimizer's kernel, also in a shard.
    wide = {"model.width": 256, "model.heads": 4, "model.vocab_size": 8192}
    records = run_rows(product, "cuda", GPT2 | wide, LLAMA | wide, warmup=3, steps=3, **settings)
    for record, stats in zip(records, replaced(records), strict=True):
        assert ("optimizer" in stats) == ("precision" not in settings)
        unjoined = record is records[1] and settings.get("precision") == "bf16"
        assert ("attention" in stats) == (is_faster(64, "cuda") and not unjoined)
        assert ("copies" in stats) == (not {"precision", "strategy"} & set(settings))
        if "executor.compile" in settings and "strategy" not in settings:
            assert (record["summary"]["graphs"], record["summary"]["graph_breaks"]) == (1, 0)


@pytest.mark.parametrize(
    ("words", "left_out"),
    [
        ("", set()),
        ("optimizer=sgd", {"optimizer", "copies"}),
        ("precision=bf16", {"optimizer", "copies"}),
        ("precision=fp32", {"attention", "copies"}),
        ("precision=fp32 strategy=fsdp strategy.param_dtype=bfloat16", {"copies"}),
        ("strategy=cp", {"attention", "copies"}),
        ("grad_clip=1", {"copies"}),
        ("phase=forward", {"loss", "optimizer", "copies"}),
        ("strategy=fsdp strategy.wrap=size", {"loss", "linear", "attention", "copies"}),
    ],
)
def test_by_default_it_takes_the_kernels_that_go_with_the_case(words, left_out):
    case = plan(f"model=llama-tiny executor=triton {words}", machine(2)).case
    every = ALL | {"attention", "optimizer", "copies"}
    assert set(case.executor_args["kernels"]) == every - left_out


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("executor.kernels=[linear,attention]", "Add rope to executor.kernels"),
        ("executor.kernels=[attention] strategy=fsdp strategy.wrap=size", "Leave attention out"),
        ("executor.kernels=[copies] optimizer=sgd", "Leave copies out"),
    ],
)
def test_it_asks_for_another_kernel_only_where_that_would_help(words, advice):
    with pytest.raises(RequestError, match=advice) as refusal:
        plan(f"model=llama3-1b executor=triton precision=bf16-mixed {words}", machine(2))
    assert ("Add " in str(refusal.value)) == advice.startswith("Add ")


def test_the_copies_kernel_is_planned_under_the_default_precision(capsys):
    words = ("model=gpt2", "executor=triton", "executor.kernels=[copies,linear,optimizer]")
    case = plan(" ".join(words), machine(1)).case
    assert case.precision == "bf16-mixed"
    assert set(case.executor_args["kernels"]) == {"copies", "linear", "optimizer"}
    assert command(capsys, *words, "dry_run=true").status == 0
    with pytest.raises(RequestError, match="no loss scaling"):
        plan(" ".join(words), machine(1, capability=(7, 5)))


def test_a_search_does_not_go_by_the_interpreters_time(product):
    words = ("model.layers=1", "executor=triton", "executor.kernels=[norm]", "check=false")
    run = product.run(*TINY, *words, "warmup=1", "steps=1", "search=batch", TRITON_INTERPRET="1")
    assert run.status == 2 and "Unset TRITON_INTERPRET" in run.stderr
