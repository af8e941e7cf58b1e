"""executor=triton on whole models, each compared with eager by the product's own check."""

import gc
import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.errors import RequestError
from orchestrator.executors.registry import executor_of
from orchestrator.executors.triton_builtin import Fuser
from orchestrator.parallel.activation_checkpoint import apply_checkpointing
from orchestrator.parallel.mesh import emulated_world
from orchestrator.workloads.kernels import adamw, fp8_linear, linear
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
PACKAGES = {"torchao": "1", "transformers": "5"}
WITH_TORCHAO = replace(machine(1), versions=machine(1).versions | PACKAGES)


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
    in_place = HF | {"strategy": "fsdp", "world_size": 1, "executor.coalesce": True}
    rows = GPT2, LLAMA, HF, in_place, part, part | {"model.part": "sdpa"}
    *records, idle = run_rows(product, device, *rows)
    assert replaced([idle]) == [None] and "executor_idle" in codes_of(idle)
    gpt2, llama, hf, coalesced, heads = replaced(records)
    assert gpt2 == {"norm": 5, "activation": 2, "loss": 1, "linear": 8}
    assert llama == {"norm": 5, "activation": 2, "rope": 2, "loss": 1, "linear": 8}
    assert hf == {"norm": 5, "activation": 2, "rope": 2, "loss": 1, "linear": 14}
    assert coalesced == hf | {"coalesced": 3}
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


def test_on_a_qwen3_of_transformers(product, device):
    config = json.loads(Path(HF["model.id"]).read_text()) | {"model_type": "qwen3", "head_dim": 16}
    (file := product.folder / "qwen3.json").write_text(json.dumps(config))
    qwen = HF | {"model.id": str(file), "strategy": "fsdp"}
    rows = [qwen | {"precision": "bf16-fsdp"}, qwen | {"checkpointing": "selective"}]
    rows += [qwen | {"executor.compile": True}, qwen | {"precision": "fp8"}] * (device == "cuda")
    for stats in replaced(run_rows(product, device, *rows, world_size=2)):
        assert (stats["norm"], stats["rope"]) == (9, 2)


def test_under_tensor_and_expert_parallelism_and_on_gathered_weights(product, device):
    qwen = LLAMA | {"model.layers": 1, "model.kv_heads": 2, "model.qk_norm": True}
    experts = {"model.mlp": "moe", "model.experts": 4, "model.routing": "balanced"}
    rows = (
        GPT2 | {"model.layers": 1, "strategy": "tp"},
        LLAMA | {"model.kv_heads": 2, "strategy": "tp", "grad_clip": 0.1},
        qwen | {"strategy": "tp"},
        qwen | {"strategy": "fsdp", "precision": "bf16-fsdp"},
        qwen | experts | {"strategy": "mesh", "strategy.expert": 2},
        qwen | {"strategy": "fsdp", "precision": "bf16-fsdp", "executor.coalesce": True},
    )
    records = run_rows(product, device, *rows, world_size=2)
    expected = [ALL - {"rope", "loss"}, *[ALL - {"loss"}] * 2, ALL, ALL, ALL | {"coalesced"}]
    assert [set(stats) for stats in replaced(records)] == expected


def trained(device, words, steps=3):
    """The first gradients, the losses, and the passes, in this process."""
    with emulated_world(0, 1, torch.device(device)) as world:
        case = plan(words, WITH_TORCHAO).case.replace(device=device)
        passes = Passes(parallelise(build_model(case, world), case, world), case)
        step = make_step(passes, world)
        passes.accumulate()
        gradients = [weight.grad.float() for weight in passes.parallel.plain.parameters()]
        passes.clear_gradients()
        return gradients, [step.run().item() for _ in range(steps)], passes


@pytest.mark.parametrize(
    ("model", "more", "layers"),
    [
        (LLAMA, "", 14),
        (LLAMA, "model.layers=1 model.qk_norm=true checkpointing=per_op", 7),
        (LLAMA, "model.layers=1 executor.compile=true", 7),
        (GPT2, "model.layers=1", 4),
    ],
)
def test_fp8_is_as_close_to_bf16_as_torchaos(kernel_device, monkeypatch, model, more, layers):
    if kernel_device == "cpu":
        monkeypatch.setattr(torch, "compile", partial(compile_with, torch.compile, "aot_eager"))
    words = " ".join(f"{key}={value}" for key, value in model.items())
    words += f" {more} batch_size=2 seq_len=9 lr=0.01"
    eager = words.replace("executor.compile=true", "")
    true, losses, _ = trained(kernel_device, f"{eager} precision=bf16-mixed")
    theirs, _, _ = trained(kernel_device, f"{eager} precision=fp8", steps=0)
    ours, own_losses, passes = trained(kernel_device, f"{words} precision=fp8 executor=triton")
    errors = [
        (parameters_to_vector(own) - parameters_to_vector(true)).norm() for own in (ours, theirs)
    ]
    assert 0.5 * errors[1] < errors[0] < 1.3 * errors[1]
    assert own_losses == pytest.approx(losses, rel=0.02) and losses[2] < 0.9 * losses[0]
    assert passes.parallel.hooks.stats()["fp8"] == passes.parallel.stats["fp8_linears"] == layers
    assert not [own for own in passes.parallel.plain.modules() if "Float8" in type(own).__name__]


def compile_with(compile, chosen, *args, backend=None, **options):
    return compile(*args, backend=chosen, **options | {"fullgraph": True})


@pytest.mark.parametrize(
    "words", ["precision.recipe=rowwise", "executor.fp8=false", "executor.kernels=[norm]"]
)
def test_torchao_keeps_what_the_own_fp8_layers_do_not_cover(words):
    cases = [
        plan(f"model=llama-tiny executor=triton precision=fp8 {w}", WITH_TORCHAO)
        for w in ("", words)
    ]
    assert [executor_of(own.case).runs_fp8(own.case) for own in cases] == [True, False]


@pytest.mark.parametrize(("model", "count"), [(LLAMA, 8), (HF, 8), (GPT2, 6)])
def test_fp8_makes_its_inputs_again_and_gets_the_same_gradients(
    kernel_device, monkeypatch, model, count
):
    words = " ".join(f"{key}={value}" for key, value in model.items())
    words += " batch_size=1 seq_len=16 precision=fp8 executor=triton"
    case = plan(words, WITH_TORCHAO).case.replace(device=kernel_device)
    cast, transposes = fp8_linear._cast, []

    def watched(*args):
        results = cast(*args)
        transposes.extend([StorageWeakRef(results[1].untyped_storage())] * args[4])
        return results

    def copies_and_gradients():
        transposes.clear()
        loss = passes.forward(passes.batches[0])
        copies = sum(not own.expired() for own in transposes)
        weights = list(passes.parallel.plain.parameters())
        first = torch.autograd.grad(loss, weights, retain_graph=True)
        assert all(map(torch.equal, first, torch.autograd.grad(loss, weights)))
        return copies, parameters_to_vector(first)

    monkeypatch.setattr(fp8_linear, "_cast", watched)
    with emulated_world(0, 1, torch.device(kernel_device)) as world:
        passes = Passes(parallelise(build_model(case, world), case, world), case)
        with passes.parallel.hooks.context():
            copies, gradients = copies_and_gradients()
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
                all_copies, true = copies_and_gradients()
    assert (copies, all_copies) == (8 - count, 8)
    assert (gradients - true).norm() < 1e-3 * true.norm()


def test_the_optimizer_clips_as_torch_does(kernel_device, monkeypatch):
    monkeypatch.setattr(adamw, "LARGE", 512)
    words = " ".join(f"{key}={value}" for key, value in LLAMA.items())
    words += " model.layers=1 batch_size=1 seq_len=4 precision=fp32 grad_clip=0.01"
    executors = ("eager", "triton executor.kernels=[optimizer]")
    means = []
    for executor in executors:
        optimizer = trained(kernel_device, f"{words} executor={executor}", steps=1)[2].optimizer
        weights = optimizer.param_groups[0]["params"]
        means.append(parameters_to_vector(optimizer.state[own]["exp_avg"] for own in weights))
    assert optimizer.taken > 0 and means[1].norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)
    torch.testing.assert_close(means[1], means[0], rtol=1e-3, atol=1e-9)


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
    gradients, losses, _ = trained(kernel_device, f"{words} executor=eager")
    own_gradients, own_losses, passes = trained(kernel_device, f"{words} executor=triton")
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
        ("model=llama3-1b precision=bf16", True),
        ("model=llama3-1b model.qk_norm=true", False),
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
        assert ("attention" in stats) == is_faster(64, "cuda")
        assert ("copies" in stats) == (not {"precision", "strategy"} & set(settings))
        if "executor.compile" in settings and "strategy" not in settings:
            assert (record["summary"]["graphs"], record["summary"]["graph_breaks"]) == (1, 0)


@pytest.mark.gpu
def test_fp8_on_two_ranks_passes_the_check(product):
    wide = LLAMA | {"model.width": 256, "model.heads": 2, "model.kv_heads": 2, "precision": "fp8"}
    wide |= {"model.mlp_width": 512, "model.vocab_size": 8192, "grad_clip": 1}
    gathered = {"strategy.param_dtype": "bfloat16", "strategy.reduce_dtype": "float32"}
    rows = [wide | gathered | {"strategy": "fsdp"}, wide | {"strategy": "tp"}]
    rows += [rows[0] | {"executor.cudagraphs": True}]
    rows += [row | {"executor.coalesce": True} for row in rows[::2]]
    # So wide that a collective is still under way when the host frees its memory.
    rows += [rows[3] | {"model.width": 2048, "model.heads": 16, "model.mlp_width": 8192}]
    records = run_rows(product, "cuda", *rows, world_size=2, warmup=3, steps=2)
    assert [stats["fp8"] for stats in replaced(records)] == [14] * 6
    assert [stats.get("coalesced") for stats in replaced(records)] == [None] * 3 + [3] * 3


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
        ("strategy=tp", {"loss", "copies"}),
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
