"""Scripts do what their graphs did, on inputs like the real ones."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from orchestrator.graphs import harness, inputs, scripts
from orchestrator.graphs.capture import GraphRecorder


class Steep(torch.autograd.Function):
    """Its backward is not the derivative of its forward, so a script must keep it."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.sine, positive = x.sin(), x > 0
        ctx.mark_non_differentiable(positive)
        return x * x * factor, positive

    @staticmethod
    def backward(ctx, gradient, _):
        return 7 * gradient * ctx.saved_tensors[0] + ctx.sine, None


def custom(x, w):
    y, positive = Steep.apply(x @ w, 2)
    return y.masked_fill(positive, 0.5).sum()


def checkpointed(x, w, **options):
    return checkpoint(lambda t: (t @ w).sin() @ w, x, use_reentrant=False, **options).sum()


def keep_matmuls(_, operator, *args, **kwargs):
    keeps = operator is torch.ops.aten.mm.default
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = partial(create_selective_checkpoint_contexts, keep_matmuls)


def selective(x, w):
    return checkpointed(x, w, context_fn=SELECTIVE)


def cast(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = x @ w
        with torch.autocast(x.device.type, enabled=False), torch.no_grad():
            scale = (x @ w).abs().max()
    return (y.float() / scale).sum()


def in_place(x, w):
    y = x @ w
    torch._dynamo.graph_break()
    y[0, 1:] = -math.inf
    return y.relu_().mul(w[0]).sum()


def branching(x, w):
    return torch.cond(x.sum() > 100, lambda t: t.cos(), lambda t: t.sin(), (x @ w,)).sum()


def dynamic(x, w, scale=0.5):
    return (x @ w).view(x.shape[0] * 2, -1)[..., :2].mul(scale).sum() / math.sqrt(len(x))


def written(folder, function, *calls, saved=True, **options):
    torch.compiler.reset()
    recorder, compiled = GraphRecorder(saved), torch.compile(function, backend="eager", **options)
    with recorder.recording():
        for args in calls:
            compiled(*args).backward()
    writer = scripts.Writer(folder, "case", {"eager": "eager"}, as_tests=False)
    found = scripts.write_out([scripts.Seen.by(recorder)], writer, len(calls), ["eager"])
    assert not any(graph["unwritten"] for graph in found["graphs"]), found
    return [scripts.load(folder / graph["file"]) for graph in found["graphs"]], found


def leaves(device, rows=6):
    torch.manual_seed(0)
    return [torch.randn(n, 4, device=device, requires_grad=True) for n in (rows, 4)]


def agrees(script):
    """With its own inputs too. Inductor is slow on a CPU, and is in the test of the command."""
    executor = "compile" if script.DEVICE == "cuda" else "aot_eager"
    script.RECORD["saved"] = None
    assert script.check(script.as_recorded(executor)) is None
    assert script.expected()[1] is not script.expected()[0]


@pytest.mark.parametrize("function", [custom, checkpointed, selective, cast, branching, dynamic])
def test_a_script_gives_the_loss_and_gradients_of_its_function(tmp_path, device, function):
    args, options = leaves(device), {"dynamic": function is dynamic}
    loss = function(*args)
    gradients = torch.autograd.grad(loss, args)
    (script,), _ = written(tmp_path, function, args, **options)
    found = script.results(script.as_recorded("eager"))
    torch.testing.assert_close(found.pop("output 0"), loss)
    by_shape = partial(sorted, key=lambda tensor: tensor.shape)
    torch.testing.assert_close(by_shape(found.values()), by_shape(gradients))
    assert bool(script.RECORD["dynamic"]) == (function is dynamic)
    if function is selective:
        assert [torch.ops.aten.mm.default] == script.KEPT_0
    agrees(script)


def test_an_input_that_is_changed_is_compared_and_passes_gradients(tmp_path, device):
    (_, script), _ = written(tmp_path, in_place, leaves(device))
    assert script.RECORD["changes"] == [0]
    found = script.results(script.as_recorded("eager"))
    assert found["input 0"].min() == 0 and found["the gradient of input 0"].any()
    agrees(script)

    def on_a_copy(graph):
        return lambda y, *rest: graph(y.clone(), *rest)

    assert "is off by" in script.check(script.as_recorded(on_a_copy))


def test_batch_norm_changes_its_statistics(tmp_path):
    def normalise(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).sin().sum()

    (script,), _ = written(tmp_path, normalise, (leaves("cpu")[0], torch.zeros(4), torch.ones(4)))
    assert len(script.RECORD["changes"]) == 2


def test_calls_and_recompiles_are_counted_with_their_shapes(tmp_path):
    calls = [leaves("cpu", rows) for rows in (6, 8, 10, 10)]
    (_, script), found = written(tmp_path, dynamic, *calls, saved=False)
    (recompile,) = found["recompiles"]
    assert recompile["function"] == "dynamic"
    assert "size mismatch at index 0. expected 6, actual 8" in recompile["causes"][0]
    counts = [[(s["inputs"][0], s["calls"]) for s in graph["shapes"]] for graph in found["graphs"]]
    assert counts == [[((6, 4), 1)], [((10, 4), 2), ((8, 4), 1)]]
    assert script.make_inputs()[0].shape == (10, 4) and script.RECORD["dynamic"] == {0: [0]}


def test_a_hugging_face_model_under_autocast(tmp_path, device):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    config.attention_dropout = 0.1
    model, tokens = LlamaForCausalLM(config).to(device), torch.randint(50, (6, 9), device=device)
    labels = tokens.masked_fill(tokens < 9, -100)
    with torch.autocast(device, torch.bfloat16):
        found, _ = written(tmp_path, lambda: model(tokens, labels=labels).loss, ())
        loss = model.eval()(tokens, labels=labels).loss
    assert found[-1].results(found[-1].as_recorded("eager"))["output 0"] == loss
    for script in found:
        agrees(script)


def rebuilt(tensor):
    record = {"saved": None, "inputs": [inputs.describe(tensor, "cpu")]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "RECORD", record)
        return harness.make_inputs()[0]


@settings(max_examples=150)
@given(
    sizes=st.lists(st.integers(0, 6), max_size=3),
    dtype=st.sampled_from([torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.bool]),
    low=st.integers(-100, 100),
    width=st.integers(1, 20),
    view=st.sampled_from(["plain", "sliced", "turned", "broadcast"]),
)
def test_an_input_keeps_its_layout_and_range(sizes, dtype, low, width, view):
    generator = torch.Generator().manual_seed(width)
    tensor = torch.randint(low, low + width, (3, *sizes), generator=generator).to(dtype)
    views = {
        "plain": tensor[0],
        "sliced": tensor[1:, ..., 1::2] if sizes else tensor[1:],
        "turned": tensor.movedim(0, -1),
        "broadcast": tensor[1].expand(2, *sizes),
    }
    tensor = views[view].detach().requires_grad_(dtype.is_floating_point and low > 0)
    made = rebuilt(tensor)
    for trait in (torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset):
        assert trait(made) == trait(tensor)
    assert (made.dtype, made.requires_grad) == (dtype, tensor.requires_grad)
    assert not made.numel() or tensor.min() <= made.min() <= made.max() <= tensor.max()


def test_values_that_mean_something_keep_their_meaning():
    labels = rebuilt(torch.randint(3, 9, (500,)).masked_fill(torch.arange(500) < 100, -100))
    assert set(labels.tolist()) == {-100, *range(3, 9)} and 50 < (labels < 0).sum() < 150
    mask = torch.full((2, 5, 5), -math.inf).triu(1)
    assert torch.equal(rebuilt(mask), mask) and torch.equal(rebuilt(mask == 0), mask == 0)
    offsets = rebuilt(torch.tensor([0, 3, 3, 40, 90]))
    assert offsets.diff().min() >= 0 and (offsets[0], offsets[-1]) == (0, 90)
    assert sorted(rebuilt(torch.randperm(30)).tolist()) == list(range(30))
    coordinates = torch.stack([torch.arange(40) % 3, torch.arange(40)], dim=1)
    assert rebuilt(coordinates)[:, 0].max() == 2
    assert rebuilt(coordinates.view(4, 10, 2))[..., 0].max() == 2
    orders = rebuilt(torch.rand(3, 20).argsort(1))
    assert torch.equal(orders.sort(1).values, torch.arange(20).expand(3, -1))
    pixels = rebuilt(torch.arange(900).remainder(150).masked_fill(torch.arange(900) % 7 == 0, 255))
    assert pixels.max() == 255 and pixels[pixels < 255].max() < 150
    weights = torch.randn(10_000) * 0.02
    assert rebuilt(weights).std() == pytest.approx(0.02, rel=0.05)
