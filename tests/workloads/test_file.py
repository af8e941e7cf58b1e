"""A user's own model: how it is loaded, cut into blocks, reduced to a loss and counted."""

import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import flop_registry

from orchestrator.benchmarks.model.build import as_loss, count_batch
from orchestrator.benchmarks.model.count_flops import count_flops, step_flops
from orchestrator.measure.flops import FlopCounter
from orchestrator.parallel.fsdp import choose_units
from orchestrator.parallel.strategies import Fsdp
from orchestrator.workloads.base import Batch, BuildRequest, Model, Structure, WorkloadError
from orchestrator.workloads.models.blocks import find_blocks
from orchestrator.workloads.models.gpt2 import Gpt2
from orchestrator.workloads.models.specs import FileSpec, Gpt2Spec

from ..cases import machine, plan
from ..product import MODELS


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def build(source, name="my model.py", dtype=torch.float32):
        (tmp_path / name).write_text("import torch\nfrom torch import nn\n" + source)
        return FileSpec(path=str(tmp_path / name)).build(
            BuildRequest(torch.device("cpu"), dtype, 3, 5, 0)
        )

    return build


def test_weights_are_kept_and_cast_with_the_floating_inputs(build, tmp_path):
    (tmp_path / "neighbour_of_model.py").write_text("VALUE = 0.5")
    model = build(
        "from neighbour_of_model import VALUE\n"
        "def make(shape):\n"
        "    layer = nn.Linear(5, 1); nn.init.constant_(layer.weight, VALUE)\n"
        "    return layer, {'x': torch.ones(shape), 'ids': [torch.ones(1, dtype=torch.long)]}",
        name="torch.py",
        dtype=torch.bfloat16,
    )
    inputs = model.batches[0].kwargs
    assert sys.modules["torch"] is torch and (model.rows, model.seq_len) == (3, 5)
    assert model.module.weight.dtype == inputs["x"].dtype == torch.bfloat16
    assert model.module.weight.eq(0.5).all() and inputs["ids"][0].dtype == torch.long


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("nn.Linear(1, 1)", "returned Linear"),
        ("(), nn.Linear(1, 1)", r"returned \(tuple, Linear\)"),
        ("nn.Linear(1, 1), 3", "tuple or a dict"),
        ("nn.Linear(1, 1, device='meta'), ()", "meta device"),
        ("nn.LazyLinear(1), ()", "lazy layers"),
    ],
)
def test_a_wrong_return_value_is_explained(build, result, message):
    with pytest.raises(WorkloadError, match=message):
        build(f"def make(): return {result}")


def test_blocks():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3)
    assert find_blocks(encoder, None) == tuple(encoder.layers)
    assert len(find_blocks(encoder, "layernorm")) == 6
    stack = nn.Sequential(nn.Embedding(4, 8), encoder)
    assert find_blocks(stack, None) == (stack[0], *encoder.layers)
    mlp = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert find_blocks(mlp, None) == (mlp[0], mlp[2])
    with pytest.raises(WorkloadError, match="Linear, ReLU"):
        find_blocks(mlp, "Block")
    units = choose_units(
        Model(layer, (), Structure(()), None, None), Fsdp(name="fsdp", wrap="size", min_params=50)
    )
    assert layer.self_attn in units and layer.self_attn.out_proj not in units


@dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


TWO, THREES = torch.tensor(2.0), torch.full((4,), 3.0)


@pytest.mark.parametrize(
    ("output", "loss"),
    [
        (TWO, 2), (THREES, 3), ((THREES, TWO), 2), ({"z": TWO, "loss": THREES}, 3),
        (Output(THREES, TWO), 2), (Output(THREES), 3), ([THREES, (THREES, torch.arange(9))], 6),
        (torch.arange(3), None),
    ],
)  # fmt: skip
def test_outputs_are_reduced_to_one_loss(output, loss):
    assert as_loss(output) == loss


def counted(module, *inputs, words="", device="cpu"):
    case = plan(f"model=gpt2 {words}", machine(gpus=int(device == "cuda"))).case
    batch = Batch(tuple(tensor.to(device) for tensor in inputs))
    flops, warnings = count_flops(
        Model(module.to(device), (batch,), Structure(()), None, None), case
    )
    return " ".join(notice.text for notice in warnings) or step_flops(flops, case)


@pytest.mark.parametrize(
    ("words", "thirds"),
    [("phase=train", 3), ("phase=backward", 2), ("phase=inference", 1), ("grad_accum=2", 6)],
)
def test_counted_flops_agree_with_the_formula_attention_included(device, words, thirds):
    module = Gpt2(Gpt2Spec(layers=2, width=64, heads=2, vocab_size=128))
    tokens = torch.zeros(3, 16, dtype=torch.long)
    per_token = 6 * (24 * 64**2 + 128 * 64) + 12 * 2 * 64 * 16
    assert counted(module, tokens, tokens, words=words, device=device) == 16 * per_token * thirds


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_not_counted_and_the_model_is_left_as_it_was(reentrant):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    net = Net(nn.Linear(4, 6), nn.BatchNorm1d(6))
    assert counted(net, torch.randn(5, 4, requires_grad=True)) == 3 * 2 * 5 * 4 * 6
    assert net[1].num_batches_tracked == 0 and net[0].weight.grad is None


def test_a_formula_of_the_users_own_may_give_a_float(monkeypatch):
    monkeypatch.setitem(flop_registry, torch.ops.aten.addmm, lambda *args, **kwargs: 10.0)
    flops = counted(nn.Linear(2, 2), torch.ones(1, 2), words="phase=forward")
    assert (flops, type(flops)) == (10, int)


def test_an_operator_without_a_formula_gives_no_figure():
    assert "no formula for aten::_trilinear" in counted(nn.Bilinear(2, 2, 2), *torch.ones(2, 1, 2))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_backward_of_a_grouped_convolution_is_twice_its_forward(kind):
    x = torch.ones(1, 8, 5, 5, requires_grad=True)
    assert counted(kind(8, 8, 3, padding=1, groups=8), x) == 3 * 2 * 8 * 25 * 9


def test_a_loss_that_misses_most_weights_is_said():
    class Net(nn.ModuleList):
        def forward(self, x):
            return self[0](x), self[1](x).sum()

    net = Net([nn.Linear(4, 9, bias=False), nn.Linear(4, 1, bias=False)])
    assert counted(net, torch.ones(4)).startswith("90% of the trainable weights, such as 0.weight")


def test_a_file_in_a_package_may_import_relatively(build, tmp_path):
    (tmp_path / "user_package").mkdir()
    (tmp_path / "user_package/sizes.py").write_text("WIDTH = 7")
    source = "from .sizes import WIDTH\ndef make(): return nn.Linear(WIDTH, 1), ()"
    assert build(source, name="user_package/net.py").module.in_features == 7


def test_tokens_come_from_the_mask_and_any_output_with_a_loss_is_sharded(product):
    model = (
        "+model=file",
        f"model.path={MODELS / 'counted.py'}:padded",
        "batch_size=3",
        "seq_len=16",
    )
    run = product.run("-m", *model, "strategy=ddp,fsdp,fsdp1", "strategy.wrap=whole", "steps=2")
    losses = [record["summary"]["final_loss"] for record in run.records]
    assert run.status == 0 and losses == pytest.approx(losses[:1] * 3, rel=1e-5)
    for record in run.records:
        assert [rank["tokens_per_step"] for rank in record["ranks"]] == [6, 6]
        assert record["summary"]["padding_share"] == 0.75


@pytest.mark.parametrize(
    ("inputs", "words", "tokens"),
    [
        ({"input_ids": torch.ones(2, 1).long(), "attention_mask": torch.ones(2, 64)}, "", 2),
        ({"x": torch.ones(2, 5).long()}, "", 10),
        ({"x": torch.ones(64, 2, 8)}, "", 128),
        ({"x": torch.ones(2, 32, 8)}, "", None),
        ({"x": torch.ones(2, 32, 8)}, "model.tokens=7", 7),
    ],
)
def test_tokens_are_counted_stated_or_unknown(inputs, words, tokens):
    case = plan(f"model=file model.path={MODELS / 'counted.py'}:padded {words}").case
    model = Model(nn.Embedding(1, 1), (Batch(kwargs=inputs),), Structure(()), 2, 64)
    assert count_batch(model, case, model.batches[0]).tokens == tokens


def test_flops_under_inference_mode_count_and_layer_drop_is_said():
    class Distilled(nn.Linear):
        def forward(self, x):
            with torch.inference_mode():
                super().forward(x)
            return super().forward(x)

    class Dropping(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x) if torch.rand(()) < 0.5 else x)

    assert counted(Distilled(4, 4), torch.ones(1, 4), words="phase=forward") == 2 * 32
    assert "FLOPs vary from step to step" in counted(Dropping(4, 4), torch.ones(1, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(("allowed", "dtype"), [(True, "tf32"), (False, "float32")])
def test_convolutions_count_against_the_peak_of_cudnns_own_tf32_switch(allowed, dtype):
    layer, x = torch.nn.Conv2d(8, 8, 3).cuda(), torch.randn(1, 8, 8, 8, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed), FlopCounter() as counter:
        layer(x)
    assert counter.matmul_dtype == dtype
