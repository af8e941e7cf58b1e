"""Each executor through its real package, with the product's own check against eager."""

import importlib.util
import re

import pytest
import torch

from orchestrator import RequestError

from ..cases import machine, plan
from ..product import ROOT
from ..stored import codes_of
from ..workloads.test_models import built

SIZES = ("model.width=256", "model.vocab_size=2048", "batch_size=4", "seq_len=256", "steps=2")
LLAMA = ("-m", "model=llama-tiny", *SIZES, "warmup=3")
HF = ("-m", "model=hf", f"model.id={ROOT / 'conf/suite/smoke_files/config.json'}", *SIZES[2:])
VERSIONS = {"triton": "3", "liger": "1", "thunder": "1", "flaggems": "1", "torchao": "1"}


def needs(module):
    absent = importlib.util.find_spec(module) is None
    return pytest.mark.skipif(absent, reason=f"{module} is not installed")


def checked(run):
    assert run.status == 0, run.stdout
    assert all(r["check"]["against"] == "eager" for r in run.records if r["case"]["checked"])
    return run.records


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words",
    [
        "phase=train,forward_backward,forward,inference precision=bf16-mixed,fp16-mixed",
        "optimizer=sgd,rmsprop grad_accum=2 grad_clip=0.5 checkpointing=full",
        "strategy=ddp,fsdp,tp world_size=2",
    ],
)
def test_replays_train_as_eager_steps_do(product, words):
    run = product.run(*LLAMA, "executor=eager,cudagraphs", *words.split(), device="cuda")
    twins = {}
    for record in checked(run):
        own = tuple(word for word in record["arguments"] if not word.startswith("executor"))
        twins.setdefault(own, {})[record["case"]["executor"]] = record["summary"]
    for twin in twins.values():
        eager, graphed = twin["eager"], twin["cudagraphs"]
        assert graphed["final_loss"] == pytest.approx(eager["final_loss"], rel=1e-3)
        assert graphed["peak_allocated_bytes"] > 0.9 * eager["peak_allocated_bytes"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "words",
    ["executor=eager,cudagraphs", "executor=triton strategy=ddp,fsdp world_size=2"],
)
def test_tuned_matmuls_agree_with_eager(product, words):
    # Only the head's matmuls are large enough to be tuned, at 3 s each.
    sizes = ("model=gpt2", "model.layers=1", "batch_size=2", "warmup=2", "steps=2")
    run = product.run("-m", *sizes, *words.split(), "executor.tune_matmuls=true", device="cuda")
    for record in checked(run):
        assert record["case"]["checked"]
        changed = record["ranks"][0]["executor_stats"]["tuned_matmuls"]
        assert changed or "no_tuned_matmul" in codes_of(record)


@pytest.mark.gpu
@needs("liger_kernel")
def test_liger(product):
    words = ("executor=liger", "model=llama-tiny,gpt2-tiny,gemma-7b", "model.layers=2")
    run = product.run(*LLAMA, *words, "model.mlp_width=512", "strategy=fsdp", device="cuda")
    llama, gpt2, _ = (record["ranks"][0]["executor_stats"] for record in checked(run))
    assert llama == {"norm": 5, "activation": 2, "rope": 2, "loss": 1}
    assert gpt2 == {"norm": 5, "loss": 1}


@pytest.mark.gpu
@needs("liger_kernel")
def test_ligers_patch_of_transformers_ends_with_its_case(product):
    run = product.run(*HF, "executor=liger", "seed=0,1", device="cuda")
    for record in checked(run):
        # Left in place, the patch would not be made again, and eager would have it too.
        assert record["ranks"][0]["executor_stats"]["apply_rotary_pos_emb"] == 1
        assert record["check"]["error"] > 0


@pytest.mark.gpu
@needs("flag_gems")
def test_flaggems(product):
    words = ("executor=flaggems", "executor.include=[silu,silu_backward],[tanh],[sliu]")
    used, idle, misspelt = product.run(*LLAMA, *words, device="cuda").records
    assert used["check"] and used["ranks"][0]["executor_stats"] == {"operators": ["silu"]}
    assert "executor_idle" in codes_of(idle)
    assert misspelt["status"] == "error" and "Did you mean silu?" in misspelt["reason"]


@needs("thunder")
@pytest.mark.parametrize("executor", ["thunder", "thunderfx"])
def test_thunder(product, device, executor):
    words = (f"executor={executor}", "model.layers=1", "strategy=ddp,fsdp", "world_size=2")
    words += ("precision=bf16", "executor.executors=[sdpa]") if device == "cuda" else ()
    run = product.run(*LLAMA, *words, device=device)
    if "does not import under torch" in " ".join(run.stdout.split()):
        pytest.skip(run.records[0]["reason"])
    for record in checked(run):
        stats = record["ranks"][0]["executor_stats"]
        assert stats["cache_hits"] > stats["cache_misses"] > 0
        assert ("sdpa" in stats["calls_by_executor"]) == (device == "cuda")


@needs("thunder")
def test_thunder_as_a_variant_of_an_operator(product, device):
    words = ("op=swiglu", "shapes=64x128", "variants=[eager,thunder]", "phase=forward_backward")
    _, thunder = product.run(*words, device=device).records
    if thunder["status"] == "skipped":
        pytest.skip(thunder["reason"])
    assert thunder["status"] == "ok" and thunder["summary"]["speedup"] > 0


@pytest.mark.gpu
@needs("torchao")
def test_fp8(product):
    words = ("precision=fp8", "precision.recipe=tensorwise,rowwise", "strategy=fsdp,tp")
    run = product.run(*LLAMA, *words, "world_size=2", device="cuda")
    for record in checked(run):
        assert record["ranks"][0]["executor_stats"] == {"fp8_linears": 14, "other_linears": 1}
        # Above bfloat16's error, so the matmuls really were in FP8.
        assert record["check"]["error"] > 0.03


@needs("torchao")
def test_fp8_keeps_the_weights_and_leaves_heads_and_odd_sizes():
    from orchestrator.parallel import fp8

    module = built("model=llama-tiny model.mlp_width=100 model.tied=true")[0].module
    before = dict(module.named_parameters())
    assert fp8.convert(module, "rowwise") == {"fp8_linears": 8, "other_linears": 7}
    assert all(weight is before[name] for name, weight in module.named_parameters())
    assert type(module.head) is torch.nn.Linear is not type(module.blocks[0].attention.key)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("executor=cudagraphs device=cpu", "needs a GPU"),
        ("executor=cudagraphs phase=backward", "a backward without its forward"),
        ("executor=cudagraphs strategy=pp world_size=2", "pipeline keeps"),
        ("executor=cudagraphs precision=fp16-mixed optimizer=sgd", "unless the optimizer is fused"),
        (
            "executor=compile executor.cudagraphs=true executor.mode=reduce-overhead",
            "captured again",
        ),
        ("executor.tune_matmuls=true device=cpu", "needs an NVIDIA GPU"),
        ("executor.tune_matmuls=true", "this torch is built without CUDA"),
        ("tune_matmuls=true", "Did you mean executor.tune_matmuls?"),
        ("executor=flaggems executor.tune_matmuls=true", "away from FlagGems"),
        ("executor=liger strategy=tp world_size=2", "takes no DTensors"),
        ("executor=liger strategy=fsdp strategy.wrap=size", "without calling it"),
        ("executor=triton executor.kernels=[loss] strategy=tp world_size=2", "whole vocabulary"),
        ("executor=triton device=cpu", "TRITON_INTERPRET=1"),
        ("executor=triton executor.kernels=[loss] phase=backward", "gradients in forward"),
        ("executor=triton executor.kernels=[optimizer] optimizer=sgd", "the fused adamw"),
        ("executor=triton executor.kernels=[attention] precision=bf16", "Add linear and rope"),
        ("executor=triton executor.kernels=[copies] precision=bf16-mixed", "Add linear and optim"),
        ("executor=triton executor.kernels=[linear,attention] precision=fp32", "requires bfloat16"),
        ("executor=triton executor.kernels=[]", "an empty list"),
        ("executor=compile strategy=ddp strategy.bucket_cap_mb=0.5", "cannot split its graph"),
        ("executor=liger phase=forward", "gradients in forward"),
        ("executor=thunder strategy=hsdp", "Use executor=thunderfx"),
        ("executor=thunder strategy=fsdp strategy.wrap=whole", "has no strategy.wrap"),
        ("executor=thunder strategy=ddp grad_accum=2", "after each micro-batch"),
        ("executor=thunderfx executor.executors=[nvfuser]", "github.com/NVIDIA/Fuser"),
        ("executor=thunderfx executor.executors=[nvfusr]", "Did you mean nvfuser?"),
        ("executor=file executor.path=nowhere.py", "Cannot read nowhere.py"),
        ("precision=fp8 device=cpu", "needs a CUDA GPU"),
    ],
)
def test_what_cannot_work_is_refused(words, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        plan(f"model=llama-tiny {words}", machine(8, versions=VERSIONS))


def test_fp8_needs_its_package_and_its_hardware():
    with pytest.raises(RequestError, match="pip install torchao"):
        plan("model=gpt2 precision=fp8", machine(1))
    with pytest.raises(RequestError, match="an Ada GPU or a later one"):
        plan("model=gpt2 precision=fp8", machine(1, capability=(8, 0), versions=VERSIONS))


def test_checks_and_breakdowns_leave_a_case_its_id():
    words = ("", "check=false", "breakdown=true")
    assert len({plan(f"model=gpt2 executor=compile {word}").case.id for word in words}) == 1
