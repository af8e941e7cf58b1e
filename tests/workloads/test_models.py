"""The built-in models are the published ones, and those of other packages run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from orchestrator import RequestError
from orchestrator.benchmarks.model.build import build_model
from orchestrator.benchmarks.model.count_flops import count_flops
from orchestrator.benchmarks.model.parallelise import parallelise
from orchestrator.benchmarks.model.phases import Passes, make_step
from orchestrator.plan.request import read_config
from orchestrator.workloads.models.decoder import Decoder
from orchestrator.workloads.models.resnet import ResNet
from orchestrator.workloads.models.specs import DecoderSpec, ResNetSpec

from ..cases import machine, plan
from ..product import HUGE_PAGES

PUBLISHED = {
    "llama2-7b": 6_738_415_616, "llama2-13b": 13_015_864_320, "llama2-70b": 68_976_648_192,
    "llama3-1b": 1_235_814_400, "llama3-8b": 8_030_261_248, "llama3-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096, "gemma-7b": 8_537_680_896, "pythia-1b": 1_011_781_632,
    "mixtral-8x7b": 46_702_792_704, "resnet50": 25_557_032, "llama3-405b": 405_853_388_800,
    "qwen3-0.6b": 596_049_920, "qwen3-1.7b": 1_720_574_976, "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360, "qwen3-14b": 14_768_307_200, "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624, "qwen3-235b-a22b": 235_093_634_560,
}  # fmt: skip
PACKAGES = dict.fromkeys(("transformers", "peft", "litgpt", "torchbench", "triton", "timm"), "1")
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 48,
    "vocab_size": 99,
}  # fmt: skip


def built(words, device="cpu"):
    """The model with its weights, its step and its case, as a lone rank would have them."""
    case = plan(words, machine(gpus=int(device == "cuda"), versions=PACKAGES)).case
    world = SimpleNamespace(rank=0, size=1, device=torch.device(device))
    world.align = world.barrier = lambda: None
    model = build_model(case, world)
    step = make_step(Passes(parallelise(model, case, world), case), world)
    return model, step, case


def counted(spec):
    with torch.device("meta"):
        module = (ResNet if isinstance(spec, ResNetSpec) else Decoder)(spec)
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts(name):
    spec = read_config([f"model={name}"]).model
    assert counted(spec) == spec.parameters == PUBLISHED[name]


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "mlp": st.sampled_from(["swiglu", "geglu", "neox", "moe"]),
            "norm": st.sampled_from(["rms", "layer"]),
            "kv_heads": st.sampled_from([None, 1, 2]),
            "head_dim": st.sampled_from([None, 6]),
            "bias": st.booleans(),
            "tied": st.booleans(),
            "qk_norm": st.booleans(),
        }
    )
)
def test_the_formula_counts_every_kind_of_decoder(options):
    spec = DecoderSpec(layers=3, width=16, heads=4, mlp_width=20, vocab_size=30, **options)
    assert counted(spec) == spec.parameters


def their_weights(theirs):
    """Transformers' parameters under our names."""
    renames = {
        "model.": "", "gpt_neox.": "", "embed_tokens": "tokens", "embed_in": "tokens",
        "layers.": "blocks.", "lm_head": "head", "embed_out": "head", "final_layer_norm": "norm",
        "input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm",
        "self_attn": "attention", "q_proj": "query", "k_proj": "key", "v_proj": "value",
        "o_proj": "project", "mlp.gate.": "mlp.router.", "experts.down_proj": "project.weight",
        "gate_proj": "gate", ".up_proj": ".expand", "down_proj": "project",
        "dense_h_to_4h": "expand", "dense_4h_to_h": "project", "dense": "project",
        "q_norm": "query_rms", "k_norm": "key_rms",
    }  # fmt: skip
    weights = {}
    for name, tensor in theirs.named_parameters(remove_duplicate=False):
        for old, new in renames.items():
            name = name.replace(old, new)
        if "query_key_value" in name:
            for number, own in enumerate(("query", "key", "value")):
                part = tensor.unflatten(0, (4, 3, -1))[:, number].flatten(0, 1)
                weights[name.replace("query_key_value", own)] = part
        elif "gate_up_proj" in name:
            for own, part in zip(("gate", "expand"), tensor.chunk(2, dim=1), strict=True):
                weights[name.replace("experts.gate_up_proj", f"{own}.weight")] = part
        else:
            # Gemma stores a norm's weight less one.
            weights[name] = tensor + (theirs.config.model_type == "gemma" and "norm" in name)
    return weights


LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
}  # fmt: skip
QWEN3 = {"num_key_value_heads": 2, "head_dim": 32, "rope_theta": 1e6}
THEIRS = {
    "llama2-7b": ("llama", {"rms_norm_eps": 1e-5}),
    "llama3-1b": ("llama", {
        "rms_norm_eps": 1e-5, "num_key_value_heads": 2, "tie_word_embeddings": True,
        "rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 131072,
    }),
    "gemma-7b": ("gemma", {"head_dim": 32, "num_key_value_heads": 4}),
    "pythia-1b": ("gpt_neox", {}),
    "mixtral-8x7b": ("mixtral", {"num_key_value_heads": 2}),
    "qwen3-8b": ("qwen3", QWEN3),
    "qwen3-30b-a3b": ("qwen3_moe", QWEN3 | {"moe_intermediate_size": 48, "norm_topk_prob": True}),
}  # fmt: skip


def pair_of(name):
    """Our model and that of Transformers, with the same weights."""
    torch.manual_seed(0)
    kind, options = THEIRS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options, initializer_range=0.2)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    sizes = {"layers": 2, "width": 64, "heads": 4, "mlp_width": 48, "vocab_size": 99}
    sizes |= {"kv_heads": options.get("num_key_value_heads"), "head_dim": options.get("head_dim")}
    ours = Decoder(replace(read_config([f"model={name}"]).model, **sizes))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    ours.load_state_dict(their_weights(theirs))
    return ours, theirs


@pytest.mark.parametrize("name", THEIRS)
def test_logits_are_those_of_transformers(name):
    ours, theirs = pair_of(name)
    tokens, logits = torch.randint(99, (2, 300)), []
    ours.head.register_forward_hook(lambda _, __, output: logits.append(output))
    ours(tokens, tokens)
    torch.testing.assert_close(logits[0], theirs(tokens).logits, rtol=1e-3, atol=1e-3)


def test_resnet_is_that_of_transformers_and_takes_its_published_flops():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[16, 32], depths=[2, 2], num_labels=7
    )
    theirs = transformers.ResNetForImageClassification(config)
    ours = ResNet(ResNetSpec(stages=(2, 2), width=4, classes=7))
    with torch.no_grad():
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.copy_(other.add_(0.1 * torch.randn_like(other)))
    images, labels = torch.randn(3, 3, 32, 32), torch.tensor([0, 3, 6])
    torch.testing.assert_close(ours(images, labels), theirs(images, labels=labels).loss)
    model, _, case = built("model=resnet50 batch_size=1 phase=inference")
    assert count_flops(model, case)[0].forward == pytest.approx(2 * 4.09e9, rel=0.005)


def test_flops_give_torchtitans_mfu_for_llama_3_8b():
    flops = read_config(["model=llama3-8b"]).model.anatomy.flops("whole", 1, 8192)
    per_token = flops.of_phase("train") / 8192
    assert [round(rate * per_token / 989e12, 2) for rate in (5762, 6667)] == [0.34, 0.39]


PARTS = "embedding norm attention sdpa qkv_rope mlp activation block blocks loss whole"


@pytest.mark.parametrize("name", ["gpt2-tiny", "llama-tiny", "mixtral-tiny"])
@pytest.mark.parametrize("part", PARTS.split())
def test_a_part_does_the_work_that_it_declares_and_no_more(name, part):
    words = f"model={name} model.vocab_size=128 model.part={part} phase=forward_backward"
    model, step, _ = built(f"{words} batch_size=2 seq_len=16")
    # The plain kernel, whose products the counter can see.
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain, FlopCounterMode(display=False) as counter:
        step.run()
    assert counter.get_total_flops() == model.flops.of_phase("train")
    leaves = [*model.module.parameters(), *(x for x in model.batches[0].args if x.requires_grad)]
    assert leaves and all(leaf.grad.isfinite().all() and leaf.grad.any() for leaf in leaves)


def test_parts_without_weights_or_blocks():
    assert plan("model=llama3-8b model.part=sdpa").case.phase == "forward_backward"
    for words, message in (("strategy=ddp", "no weights"), ("checkpointing=full", "needs blocks")):
        with pytest.raises(RequestError, match=message):
            plan(f"model=llama3-8b model.part=sdpa {words}")


@pytest.mark.gpu
def test_the_grouped_product_of_the_experts_agrees_with_the_loop():
    gradients = []
    for fused in (True, False):
        model, step, _ = built("model=mixtral-tiny phase=forward_backward batch_size=4", "cuda")
        for block in model.module.blocks:
            block.mlp.aligned = fused
        step.run()
        gradients.append(model.module.blocks[0].mlp.gate.weight.grad)
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()


def test_a_missing_package_is_named():
    with pytest.raises(RequestError, match="pip install litgpt"):
        plan("model=litgpt model.id=pythia-14m")


def test_litgpt(device):
    pytest.importorskip("litgpt", reason="pip install litgpt")
    model, step, _ = built(
        "model=litgpt model.id=Pythia-14M model.layers=2 seq_len=16 lr=0.01", device
    )
    assert step.run() > step.run() and len(model.structure.blocks) == 2
    assert (
        read_config(["model=litgpt", "model.id=Llama-3.1-8B"]).model.count_parameters()
        == PUBLISHED["llama3-8b"]
    )


def test_timm(device):
    pytest.importorskip("timm", reason="pip install timm")
    model, step, case = built("model=timm model.id=resnet50 batch_size=2 phase=inference", device)
    assert count_flops(model, case)[0].forward == pytest.approx(4 * 4.09e9, rel=0.005)
    words = "model=timm model.id=vit_tiny_patch16_224 model.image_size=32 batch_size=2 lr=1e-4"
    model, step, case = built(words, device)
    assert step.run() > step.run() and len(model.structure.blocks) == 12
    assert case.workload == "vit_tiny_patch16_224"
    assert (
        read_config(["model=timm", "model.id=resnet50"]).model.count_parameters()
        == PUBLISHED["resnet50"]
    )


def test_torchbench(device):
    pytest.importorskip("torchbenchmark", reason="install github.com/pytorch/benchmark")
    model, step, _ = built("model=torchbench model.id=Lennard_Jones batch_size=5 lr=0.01", device)
    assert step.run() > step.run() and model.rows == 5


def test_models_train_alike_under_ddp_and_fsdp(product, device):
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        hub = ""
    else:
        hub = "{model: hf, model.id: distilbert/distilgpt2, model.pretrained: true, "
        hub += "model.dropout: 0, model.layers: 1"
    models = ["{model: llama-tiny", "{model: mixtral-tiny", "{model: llama-tiny, model.part: loss"]
    models += ["{model: resnet50, model.width: 4, model.image_size: 64, model.stages: [1, 1]"]
    models += [hub, f"{hub}, model.lora_rank: 4"] if hub else []
    (product.folder / "all.yaml").write_text("include:\n" + "".join(f"  - {m}}}\n" for m in models))
    words = ("world_size=2", "batch_size=2", "seq_len=8", "warmup=0", "steps=1", "precision=fp32")
    run = product.run("suite=all.yaml", "strategy=ddp,fsdp", *words, device=device, **HUGE_PAGES)
    assert run.status == 0, run.stdout
    losses = [record["summary"]["final_loss"] for record in run.records]
    assert len(losses) == 2 * len(models) and losses[::2] == pytest.approx(losses[1::2], rel=1e-4)
    if not hub:
        pytest.skip("the Hub cannot be reached, so distilgpt2 was left out")
