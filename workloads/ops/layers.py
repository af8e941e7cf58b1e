"""Whole layers, as functions of their inputs and weights."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base import Batch, Flops
from .base import Operator, OpRequest, Variant
from .inputs import Maker, eager_and_compiled, matmul_flops
from .packages import load, under_flaggems
from .specs import LayerSpec

LORA_SCALE = 2


def build(spec: LayerSpec, request: OpRequest) -> Operator:
    builders = {
        "embedding": _embedding,
        "lora_linear": _lora_linear,
        "routed_experts": _routed_experts,
        "bart_attention": _bart_attention,
    }
    return builders[spec.kind](spec, Maker(request))


def _embedding(spec: LayerSpec, make: Maker) -> Operator:
    tokens, vocabulary, width = make.shape
    ids, table = make.indices(tokens, vocabulary), make.normal(vocabulary, width)
    # A row that is looked up again comes from the cache.
    rows = tokens if make.meta else ids.unique().numel()
    by_flaggems = partial(under_flaggems, F.embedding, "embedding")
    return Operator(
        variants=eager_and_compiled(F.embedding, flaggems=by_flaggems),
        inputs=Batch((ids, table)),
        forward_bytes=ids.nbytes + (rows + tokens) * width * table.itemsize,
    )


def _lora_linear(spec: LayerSpec, make: Maker) -> Operator:
    tokens, width, out = make.shape

    def lora(x: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return F.linear(x, weight) + F.linear(F.linear(x, down), up) * LORA_SCALE

    def base() -> nn.Linear:
        return nn.Linear(width, out, bias=False, device="meta", dtype=make.dtype)

    def by_peft() -> Variant:
        peft = load("peft")
        lora = peft.LoraConfig(r=spec.rank, lora_alpha=LORA_SCALE * spec.rank, target_modules=["0"])
        own = peft.inject_adapter_in_model(lora, nn.Sequential(base()), low_cpu_mem_usage=True)[0]
        return _with_given_weights(own, (own.base_layer, own.lora_A.default, own.lora_B.default))

    def by_nemo() -> Variant:
        adapter = load("nemo", ".components._peft.lora").LinearLoRA
        layer = adapter(base(), dim=spec.rank, alpha=LORA_SCALE * spec.rank)
        return _with_given_weights(layer, (layer, layer.lora_A, layer.lora_B))

    weights = make.weight(out, width), make.weight(spec.rank, width), make.weight(out, spec.rank)
    frozen, adapter = 2 * tokens * width * out, 2 * tokens * spec.rank * (width + out)
    return Operator(
        variants=eager_and_compiled(lora, peft=by_peft, nemo=by_nemo),
        inputs=Batch((make.normal(tokens, width), *weights)),
        differentiable=(0, 2, 3),
        flops=Flops(frozen + adapter, frozen + 2 * adapter),
        matrix_dtype=make.dtype_name,
    )


def _with_given_weights(layer: nn.Module, linears: Sequence[nn.Module]) -> Variant:
    """A library's layer as a function of the same weight tensors that the other variants get."""
    for linear in linears:
        del linear.weight

    def call(x: Tensor, *weights: Tensor) -> Tensor:
        for linear, weight in zip(linears, weights, strict=True):
            vars(linear)["weight"] = weight
        return layer(x)

    return Variant(call)


def _routed_experts(spec: LayerSpec, make: Maker) -> Operator:
    """DeepSeek-V3's: sigmoid scores, normalised over the chosen experts, and a shared expert."""
    tokens, width, inner = make.shape
    experts, top_k = spec.experts, spec.top_k

    def expert(x: Tensor, expand: Tensor, project: Tensor) -> Tensor:
        gate, value = F.linear(x, expand).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * value, project)

    def layer(x: Tensor, router: Tensor, expand: Tensor, project: Tensor) -> Tensor:
        scores, chosen = F.linear(x.float(), router.float()).sigmoid().topk(top_k)
        shares = (scores / scores.sum(-1, keepdim=True)).to(x.dtype)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=experts).tolist()
        *routed, shared = zip(expand.unbind(), project.unbind(), strict=True)
        parts = zip(x[order // top_k].split(counts), routed, strict=True)
        outputs = torch.cat([expert(part, *weights) for part, weights in parts])
        outputs = outputs[order.argsort()].view(tokens, top_k, width)
        return (outputs * shares[..., None]).sum(1) + expert(x, *shared)

    weights = make.weight(experts + 1, 2 * inner, width), make.weight(experts + 1, width, inner)
    return Operator(
        variants=eager_and_compiled(layer),
        inputs=Batch((make.normal(tokens, width), make.weight(experts, width), *weights)),
        flops=matmul_flops(2 * tokens * width * (3 * inner * (top_k + 1) + experts)),
        matrix_dtype=make.dtype_name,
        # With few tokens, some experts' weights are never read.
        bytes_known=tokens * top_k >= 16 * experts,
    )


def _bart_attention(spec: LayerSpec, make: Maker) -> Operator:
    rows, length, width = make.shape

    def attend(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        *inner, out = zip(weights.unbind(), biases.unbind(), strict=True)
        q, k, v = (F.linear(x, *p).unflatten(2, (spec.heads, -1)).transpose(1, 2) for p in inner)
        return F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *out)

    args = make.normal(*make.shape), make.weight(4, width, width), make.normal(4, width, std=0.1)
    return Operator(
        variants=eager_and_compiled(attend),
        inputs=Batch(args),
        flops=matmul_flops(rows * length * width * (8 * width + 4 * length)),
        matrix_dtype=make.dtype_name,
    )
