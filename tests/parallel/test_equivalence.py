"""Two real ranks give the loss, gradients and weights of one plain process on the global batch."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from orchestrator.workloads.base import BuildRequest
from orchestrator.workloads.models import gpt2
from orchestrator.workloads.models.specs import Gpt2Spec

from ..product import Product, torchrun_on

pytestmark = pytest.mark.xdist_group("equivalence")
SPEC = Gpt2Spec(layers=2, width=64, heads=2, vocab_size=256)
COMMON = [
    "model=gpt2-tiny", "model.vocab_size=256", "global_batch_size=8", "batch_size=4", "seq_len=16",
    "precision=fp32", "phase=forward_backward",
]  # fmt: skip
GRADIENTS = [
    "strategy=ddp",
    "strategy=fsdp",
    "strategy=ddp_compile",
    "strategy=fsdp_compile",
    "strategy=fsdp_compile executor.scope=block executor.fullgraph=true",
    "strategy=ddp_compile executor.scope=block executor.backend=aot_eager checkpointing=full",
    "strategy=ddp_compile executor.backend=aot_eager executor.fullgraph=true batch_size=2",
    "strategy=fsdp_compile executor.backend=aot_eager checkpointing=selective batch_size=2",
    "strategy=ddp batch_size=1",
    "strategy=ddp batch_size=2 strategy.sync_each_micro_batch=true",
    "strategy=ddp batch_size=2 strategy.static_graph=true",
    "strategy=ddp strategy.gradient_as_bucket_view=true strategy.bucket_cap_mb=0.01",
    "strategy=ddp strategy.find_unused_parameters=true checkpointing=selective",
    "strategy=ddp phase=backward",
    "strategy=fsdp phase=backward",
    "strategy=fsdp batch_size=2",
    "strategy=fsdp batch_size=2 strategy.sync_each_micro_batch=false",
    "strategy=fsdp strategy.reshard_after_forward=false",
    "strategy=fsdp strategy.wrap=whole",
    "strategy=fsdp strategy.wrap=size strategy.min_params=10000",
    "strategy=fsdp checkpointing=full",
    "strategy=fsdp checkpointing=selective",
]
LOSS_ONLY = [f"strategy={s} phase={p}" for s in ("ddp", "fsdp") for p in ("forward", "inference")]
OPTIMIZERS = {
    "adam": torch.optim.Adam, "adamax": torch.optim.Adamax, "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad, "adamw": torch.optim.AdamW, "asgd": torch.optim.ASGD,
    "nadam": torch.optim.NAdam, "radam": torch.optim.RAdam, "rmsprop": torch.optim.RMSprop,
    "rprop": torch.optim.Rprop, "sgd": torch.optim.SGD,
}  # fmt: skip
SHARDABLE = [name for name in OPTIMIZERS if name != "rprop"]
TRAINING = [
    *(f"strategy=ddp phase=train optimizer={name}" for name in OPTIMIZERS),
    "strategy=ddp phase=train optimizer=sgd optimizer_impl=fused lr=0.1",
    *(f"strategy=fsdp phase=train optimizer={name}" for name in SHARDABLE),
    *(f"strategy=fsdp phase=train optimizer_impl=foreach optimizer={name}" for name in SHARDABLE),
    *(f"strategy={s} phase=train optimizer=sgd lr=1 grad_clip=0.1" for s in ("ddp", "fsdp")),
]
LOW_PRECISION = [
    *(
        f"strategy={strategy} phase=train optimizer=sgd lr=1 grad_clip=0.1 precision={precision}"
        for strategy in ("ddp", "fsdp")
        for precision in ("bf16-mixed", "fp16-mixed", "bf16")
    ),
    "strategy=fsdp phase=train optimizer=sgd lr=1 grad_clip=0.1 strategy.param_dtype=bfloat16 "
    "strategy.reduce_dtype=float32",
    "strategy=fsdp phase=train optimizer=adamw lr=0.001 precision=fp16-mixed",
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("ranks"), request.param
    names = [*GRADIENTS, *LOSS_ONLY, *TRAINING, *LOW_PRECISION]
    cases = {name: [*COMMON, f"device={device}", *name.split()] for name in names}
    if device == "cpu":
        # With a cold cache, Inductor takes two minutes on two ranks. The GPU runs have it.
        for name in names:
            cases[name] += ["executor.backend=aot_eager"] * ("compile" in name)
    script = Path(__file__).with_name("train_on_ranks.py")
    torchrun = torchrun_on(device, 2, folder)
    environ = Product(folder).environ(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    subprocess.run(
        [*torchrun, script, folder, json.dumps(cases)], env=environ, check=True, timeout=900
    )
    results = torch.load(folder / "results.pt")

    def result_of(name):
        assert "error" not in results[name], results[name]["error"]
        return results[name], device

    return result_of


def plain_model(device):
    """The whole batch and the weights in one process, without any of the runtime."""
    model = gpt2.build(SPEC, BuildRequest(torch.device(device), torch.float32, 8, 16, seed=0))
    module = gpt2.Gpt2(SPEC).to(device)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            model.initialise(name, parameter)
    return module, model.batches[0].args


def plain_training(device, words):
    settings = {"lr": 1e-4} | dict(word.split("=") for word in words.split())
    module, batch = plain_model(device)
    start = {
        name: parameter.detach().cpu().clone() for name, parameter in module.named_parameters()
    }
    optimizer = OPTIMIZERS[settings["optimizer"]](module.parameters(), lr=float(settings["lr"]))
    for _ in range(3):
        optimizer.zero_grad()
        loss = module(*batch)
        loss.backward()
        if "grad_clip" in settings:
            norm = torch.nn.utils.clip_grad_norm_(module.parameters(), float(settings["grad_clip"]))
            assert norm > float(settings["grad_clip"])
        optimizer.step()
    return loss.item(), start, {name: p.detach().cpu() for name, p in module.named_parameters()}


def mean(losses):
    return sum(losses) / len(losses)


@pytest.mark.parametrize("words", GRADIENTS)
def test_loss_and_gradients(ranks, words):
    result, device = ranks(words)
    module, batch = plain_model(device)
    loss = module(*batch)
    loss.backward()
    assert result["losses"][0] != result["losses"][1], "the ranks have different rows"
    assert mean(result["losses"]) == pytest.approx(loss.item(), rel=1e-6)
    expected = {name: parameter.grad.cpu() for name, parameter in module.named_parameters()}
    torch.testing.assert_close(result["gradients"], expected, rtol=1e-4, atol=1e-6)
    assert bool(result["graphs"]) == ("compile" in words) and not result["warnings"]
    assert result["wait_marks"] >= 2 and result["wait_marks"] % 2 == 0


@pytest.mark.parametrize("words", LOSS_ONLY)
def test_phases_without_backward(ranks, words):
    result, device = ranks(words)
    module, batch = plain_model(device)
    assert mean(result["losses"]) == pytest.approx(module(*batch).item(), rel=1e-6)
    assert not result["gradients"]


@pytest.mark.parametrize("words", [*TRAINING, *LOW_PRECISION])
def test_three_training_steps(ranks, words):
    result, device = ranks(words)
    loss, start, end = plain_training(device, words)
    exact = words in TRAINING
    assert mean(result["losses"]) == pytest.approx(loss, rel=1e-5 if exact else 5e-3)
    # Key biases are left out: their true gradient is 0, and Adam makes full steps of its noise.
    names = [name for name in end if name.endswith("weight") and "norm" not in name]
    moved = torch.cat([(end[name] - start[name]).flatten() for name in names])
    error = torch.cat([(result["weights"][name] - end[name]).flatten() for name in names])
    assert error.norm() < (0.02 if exact else 0.15) * moved.norm()


def test_units_of_sharding(ranks):
    assert ranks("strategy=fsdp")[0]["units"] == 3
    assert ranks("strategy=fsdp strategy.wrap=whole")[0]["units"] == 1
    # The root, the positions, and qkv and two MLP layers a block. The tied embedding is the root's.
    assert ranks("strategy=fsdp strategy.wrap=size strategy.min_params=10000")[0]["units"] == 8


def test_compile_under_fsdp_covers_embedding_blocks_and_loss(ranks):
    result, _ = ranks("strategy=fsdp_compile")
    assert (result["graphs"], result["recompiles"]) == (3, 0)
