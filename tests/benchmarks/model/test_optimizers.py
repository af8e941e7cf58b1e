"""Muon, 8-bit AdamW, an optimizer's arguments, `_target_`, and FSDP's mixed precision."""

import copy

import pytest
import torch
import yaml

import orchestrator
from orchestrator.config.parse import parse, to_yaml
from orchestrator.plan.request import read_config

from ...cases import plan
from ...stored import codes_of
from ...workloads.test_models import built
from .test_feed import suite

TINY = {"model": "llama-tiny", "model.vocab_size": 256, "seq_len": 16, "warmup": 1, "steps": 2}


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model, step, _ = built(
        "model=llama-tiny seq_len=8 optimizer=muon lr=0.01 optimizer.momentum=0.5"
    )
    twin = copy.deepcopy(model.module)
    hidden = {weight for weight in twin.blocks.parameters() if weight.ndim == 2}
    rest = [weight for weight in twin.parameters() if weight not in hidden]
    both = torch.optim.Muon(list(hidden), 0.01, momentum=0.5), torch.optim.AdamW(rest, 0.01)
    for _ in range(3):
        (loss := twin(*model.batches[0].args)).backward()
        for optimizer in both:
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(step.run(), loss, rtol=1e-4, atol=0)


def test_optimizers_and_precisions_under_strategies(product, device):
    (product.folder / "own.py").write_text("from torch.optim import SGD as Mine")
    each = TINY | {"global_batch_size": 4, "lr": 0.01, "precision": "fp32"}
    split = [{"strategy": name, "world_size": 2} for name in ("fsdp", "tp")]
    points = [each | {"optimizer": "muon", "model.qk_norm": True} | way for way in ({}, *split)]
    points += [each | {"optimizer": "sgd", "optimizer.momentum": 0.9}, each | {"optimizer": "sgd"}]
    points += [each | {"optimizer._target_": "own.Mine", "optimizer.momentum": 0.9}]
    casts = {"strategy.param_dtype": "bfloat16", "strategy.reduce_dtype": "float32"}
    points += [each | split[0] | own for own in ({"precision": "bf16-fsdp"}, casts)]
    points += [each | {"optimizer": "muon", "model": "mixtral-tiny", "breakdown": True}]
    run = suite(product, points, device)
    assert run.status == 0, run.stdout
    *muon, momentum, plain, own, named, spelt, _ = (r["summary"]["final_loss"] for r in run.records)
    assert muon == pytest.approx(muon[:1] * 3, rel=2e-3) and named == spelt
    assert own == pytest.approx(momentum, rel=1e-6) and own < plain
    *_, named, spelt, experts = run.records
    assert (named["case"]["dtype"], named["case"]["precision"]) == ("bfloat16", "bf16-fsdp")
    assert "precision_overridden" in set(codes_of(spelt)) - set(codes_of(named))
    assert "muon_partial" in codes_of(experts) and experts["summary"]["optimizer_bytes"] > 0


def test_muon_leaves_the_head_to_adamw_on_a_stage_without_blocks(product):
    each = TINY | {"model.vocab_size": 2048, "optimizer": "muon", "lr": 0.01}
    each |= {"batch_size": 2, "grad_accum": 2}
    staged = {"strategy": "pp", "strategy.balance": "cost", "world_size": 2}
    single, split = suite(product, [each, each | staged], "cpu").records
    assert [rank["stage_blocks"] for rank in split["ranks"]] == [[2], [0]]
    assert split["summary"]["final_loss"] == pytest.approx(single["summary"]["final_loss"], 2e-3)


def test_8_bit_adamw_holds_a_quarter_of_the_state(product, device):
    pytest.importorskip("torchao")
    (product.folder / "net.py").write_text(
        "import torch\ndef make(): return torch.nn.Linear(128, 128, False), torch.ones(2, 128)"
    )
    each = {
        "model": "file",
        "model.path": "net.py",
        "breakdown": True,
        "strategy": "fsdp",
        "world_size": 2,
    }
    full, small = suite(product, [each, each | {"optimizer": "adamw8bit"}], device).records
    assert small["summary"]["optimizer_bytes"] / full["summary"]["optimizer_bytes"] < 0.3
    assert small["summary"]["final_loss"] == pytest.approx(full["summary"]["final_loss"], rel=0.02)
    assert "model_compiles" not in codes_of(small)


def test_a_model_by_its_target(product):
    words = ["model._target_=torch.nn.Linear", "model.in_features=8", "model.out_features=4"]
    words += ["model.inputs._target_=torch.randn", "model.inputs._args_=[${batch_size},8]"]
    run = product.run(*words, "batch_size=3", "strategy=fsdp")
    assert (run.record["case"]["workload"], run.record["ranks"][0]["samples_per_step"]) == (
        "torch.nn.Linear",
        3,
    )
    assert run.record["summary"]["flops_per_step"] == 2 * 4 * 3 * 32
    config = read_config([*words, "batch_size=3"])
    assert parse(yaml.safe_load(to_yaml(config))) == config


def test_an_optimizer_as_hydra_configs_write_it(tmp_path):
    (tmp_path / "experiment").mkdir()
    node = "optimizer: {_target_: torch.optim.SGD, lr: 0.5, momentum: 0.9}"
    (tmp_path / "experiment/sgd.yaml").write_text(f"# @package _global_\n{node}")
    config = read_config(["model=gpt2", "+experiment=sgd", "optimizer.momentum=0.8"], (tmp_path,))
    assert (config.lr, config.optimizer_args) == (
        0.5,
        {"_target_": "torch.optim.SGD", "momentum": 0.8},
    )
    assert plan("model=gpt2 optimizer.lr=0.5").case == plan("model=gpt2 lr=0.5").case


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("precision=bf16-fsdp strategy=ddp", "is FSDP's"),
        ("optimizer=muon strategy=fsdp1", "flattens the matrices"),
        ("optimizer=sgd optimizer._target_=a.B", "contradicts optimizer=sgd"),
        ("optimizer=adamw8bit optimizer_impl=fused", "is for torch's own"),
        ("optimizer.fused=true", "Use optimizer_impl"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(orchestrator.RequestError, match=message):
        plan(f"model=gpt2-tiny {words}")


def test_a_misspelt_argument_gets_the_right_one():
    with pytest.raises(
        Exception, match=r"optimizer.weightdecay is unknown. Did you mean weight_decay"
    ):
        built("model=gpt2-tiny optimizer.weightdecay=0")
