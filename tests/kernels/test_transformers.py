"""`patch_transformers` in a user's own script."""

import copy
import inspect
import sys

import peft
import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator import kernels
from orchestrator.executors import hf_masks, triton_hf
from orchestrator.executors.patches import undone_afterwards
from orchestrator.workloads.kernels import norms
from orchestrator.workloads.kernels.launching import LAUNCHED

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 64,
}  # fmt: skip


@pytest.fixture(params=["llama", "qwen3"])
def model(request, kernel_device, monkeypatch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).to(kernel_device)
    code = sys.modules[type(model).__module__]
    for name in {"apply_rotary_pos_emb", *hf_masks._MASKS} & vars(code).keys():
        monkeypatch.setattr(code, name, getattr(code, name))
    return model


def trained(model, **more):
    tokens = torch.arange(10, device=model.device).view(2, 5) * 5
    labels = tokens.masked_fill(tokens == 15, -100)
    output = model.train()(input_ids=tokens, labels=labels, **more)
    output.loss.backward()
    return output, parameters_to_vector(p.grad for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 1e-4), (True, 0.2)])
def test_it_trains_as_before_with_the_trainers_count_of_tokens(model, fp8, tolerance):
    patched, count = copy.deepcopy(model), {"num_items_in_batch": torch.tensor(20)}
    expected, true = trained(model, **count)
    output, gradients = trained(kernels.patch_transformers(patched, fp8=fp8), **count)
    assert output.loss.item() == pytest.approx(expected.loss.item(), rel=tolerance / 10)
    assert tolerance / 1e4 < (gradients - true).norm() / true.norm() < tolerance
    assert output.logits is None and output[0] is output.loss
    assert inspect.signature(patched.forward) == inspect.signature(model.forward)
    assert patched.state_dict().keys() == model.state_dict().keys()


def test_a_layers_residual_add_is_fused_unless_a_hook_watches_the_norm(model, monkeypatch):
    true, fused, seen, norm = trained(copy.deepcopy(model))[1], [], [], norms.norm
    monkeypatch.setattr(
        norms, "norm", lambda *a: fused.extend([1] * (a[1] is not None)) or norm(*a)
    )
    gradients = trained(kernels.patch_transformers(model))[1]
    assert (gradients - true).norm() < 1e-4 * true.norm() and len(fused) == 1
    model.model.layers[0].post_attention_layernorm.register_forward_hook(
        lambda _, inputs, output: seen.append((len(inputs), output.shape))
    )
    trained(model)
    assert len(fused) == 1 and seen == [(1, (2, 5, 32))]


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", {"attention_bias": True}),
        ("mistral", {"sliding_window": 2}),
        ("qwen2", {}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}),
    ],
)
def test_joined_heads_and_carried_sums_keep_masks_and_windows(kernel_device, family, more):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **sizes, **more)
    model = transformers.AutoModelForCausalLM.from_config(config).to(kernel_device)
    mask = {"attention_mask": (torch.arange(10, device=kernel_device) != 6).view(2, 5)}
    true, undo = trained(copy.deepcopy(model), **mask)[1], []
    with undone_afterwards(undo):
        triton_hf.apply(model, triton_hf.KERNELS, undo, carries=True)
        before = LAUNCHED.copy()
        assert (trained(model, **mask)[1] - true).norm() < 1e-4 * true.norm()
        launched = LAUNCHED - before
        assert launched["norm_forward_kernel"] == 5 and launched["joined_linear"] == 4
        # This layer then runs as Transformers has it, on the sum of what the first returns.
        model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None)
        model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *_: None)
        model.zero_grad()
        assert (trained(model, **mask)[1] - true).norm() < 1e-4 * true.norm()
        assert (LAUNCHED - before)["joined_linear"] == 7


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_transformers_checkpointing_still_recomputes(model):
    true, calls = trained(copy.deepcopy(model))[1], []
    kernels.patch_transformers(model).gradient_checkpointing_enable()
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert (trained(model)[1] - true).norm() < 1e-4 * true.norm() and len(calls) == 2


def test_evaluation_and_generation_keep_their_logits(model):
    tokens = torch.arange(4, device=model.device)[None]
    options = {"max_new_tokens": 3, "do_sample": False}
    expected, words = model.eval()(tokens, labels=tokens), model.generate(tokens, **options)
    output = kernels.patch_transformers(model)(tokens, labels=tokens)
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
    assert torch.equal(model.generate(tokens, **options), words)


def test_adapters_that_come_later_are_trained(model):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    patched = copy.deepcopy(model)
    true = trained(adapted(model))[1]
    gradients = trained(adapted(kernels.patch_transformers(patched)))[1]
    assert (gradients - true).norm() < 1e-4 * true.norm()


class Reads(TorchDispatchMode):
    """Counts the values that Transformers reads on the host, each of which waits for a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*args, **kwargs or {})


def test_only_positions_that_are_given_are_searched_for_packed_sequences(model):
    def reads(model):
        with Reads() as found:
            return trained(model, use_cache=False)[1], found.count

    other, packed = copy.deepcopy(model), torch.tensor([[0, 1, 0, 1, 2]], device=model.device)
    true, before = reads(copy.deepcopy(model))
    apart = trained(copy.deepcopy(model), use_cache=False, position_ids=packed)[1]
    gradients, after = reads(kernels.patch_transformers(model))
    assert (gradients - true).norm() < 1e-4 * true.norm() and before > after == 0
    model.zero_grad()
    for own in (other, model):
        gradients = trained(own, use_cache=False, position_ids=packed)[1]
        assert (gradients - apart).norm() < 1e-4 * apart.norm() < (true - apart).norm() / 100


def test_a_deep_copy_runs_on_its_own_weights(model):
    plain, other = copy.deepcopy(model), copy.deepcopy(kernels.patch_transformers(model))
    for weight in (*plain.parameters(), *other.parameters()):
        weight.data *= 2
    true, (output, gradients) = trained(plain)[1], trained(other)
    assert (gradients - true).norm() < 1e-4 * true.norm() and output.logits is None
    assert all(weight.grad is None for weight in model.parameters())


def test_it_compiles_as_one_graph(model):
    true = trained(copy.deepcopy(model), use_cache=False)[1]
    torch.compiler.reset()
    kernels.patch_transformers(model).compile(fullgraph=True, backend="aot_eager")
    assert (trained(model, use_cache=False)[1] - true).norm() < 1e-4 * true.norm()


def doubled(layer):
    inner = layer.forward
    layer.forward = lambda x: 2 * inner(x)


def of_class(module, name, **methods):
    module.__class__ = type(name, (type(module),), methods)


def with_bias(layer):
    layer.bias = torch.nn.Parameter(layer.weight.new_ones(layer.out_features))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: doubled(layer.self_attn.v_proj),
        lambda layer: doubled(layer.mlp.up_proj),
        lambda layer: layer.self_attn.v_proj.register_full_backward_pre_hook(
            lambda _, gradients: (2 * gradients[0],)
        ),
        lambda layer: with_bias(layer.self_attn.v_proj),
        lambda layer: with_bias(layer.mlp.up_proj),
        # As fully_shard does.
        lambda layer: of_class(layer.self_attn, "FSDPAttention"),
    ],
)
def test_what_changes_a_layer_after_the_patch_takes_effect(model, change):
    patched = copy.deepcopy(model)
    change(model.model.layers[0])
    true = trained(model)[1]
    change(kernels.patch_transformers(patched).model.layers[0])
    assert (trained(patched)[1] - true).norm() < 1e-4 * true.norm()


def test_a_users_own_classes_keep_their_forward(model):
    layer = model.model.layers[0]
    of_class(layer.mlp, "PlainMLP", forward=lambda own, x: own.down_proj(own.up_proj(x)))
    layer.mlp.gate_proj.requires_grad_(False)
    layer.unused = type("GatedAttention", (torch.nn.Module,), {})()
    true = trained(copy.deepcopy(model))[1]
    assert (trained(kernels.patch_transformers(model))[1] - true).norm() < 1e-4 * true.norm()


def test_an_attention_function_can_write_to_its_module(model, monkeypatch):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    inner = functions["sdpa"]

    def noting(module, query, *args, **named):
        module.seen = query.shape
        return inner(module, query, *args, **named)

    monkeypatch.setitem(type(functions)._global_mapping, "sdpa", noting)
    trained(kernels.patch_transformers(model))
    assert model.model.layers[0].self_attn.seen == (2, 2, 5, 16)


def test_other_models_and_a_second_patch_are_refused(model):
    with pytest.raises(ValueError, match="and not Sequential"):
        kernels.patch_transformers(torch.nn.Sequential(model))
    with pytest.raises(ValueError, match="already patched"):
        kernels.patch_transformers(kernels.patch_transformers(model))
