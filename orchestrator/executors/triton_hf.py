"""Puts the project's kernels into the models of Transformers whose code they are known to match."""

import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.fp8 import convertible
from ..workloads.kernels import norms
from ..workloads.kernels.activations import swiglu
from ..workloads.kernels.heads import split_and_rope
from ..workloads.kernels.internals import has_hooks
from ..workloads.kernels.launching import computed_in
from ..workloads.kernels.linear_entropy import linear_cross_entropy
from ..workloads.kernels.normed_heads import split_norm_and_rope
from ..workloads.kernels.rotary import rope
from .hf_masks import skip_search_for_packing
from .patches import Patch, put
from .triton_layers import (
    Weights,
    block_norm,
    can_join,
    follow_attention,
    gated_mlp,
    in_fp8,
    run_with,
    use_fp8,
)

LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")
# These do nothing to their logits between the head and the loss.
PLAIN_LOSS = (*LIKE_LLAMA, "gpt2")
IGNORED = -100
KERNELS = ("norm", "activation", "rope", "loss", "linear")
# The residual stream, or else the stream so far and the last branch, which the next norm adds.
Stream = Tensor | tuple[Tensor, Tensor]


def patch_transformers(model: nn.Module, *, fp8: bool = False) -> nn.Module:
    """Puts the kernels into a Llama, Mistral, Qwen2 or Qwen3 of Transformers, and returns it.

    In training mode and with `labels`, its output then has a loss and no logits.
    """
    if _family(model) not in LIKE_LLAMA:
        raise ValueError(
            f"The kernels fit Transformers' {', '.join(LIKE_LLAMA)}, and not "
            f"{type(model).__name__}. Patch the model before anything wraps it."
        )
    if "forward" in vars(model):
        raise ValueError("The model's forward is already patched.")
    if fp8:
        use_fp8(convertible(model))
    loss = _FusedLoss(on=False)
    if apply(model, KERNELS, [], loss)["loss"]:
        # Trainer reads the signature.
        vars(model)["forward"] = update_wrapper(
            partial(loss.forward, model, model.forward), model.forward
        )
    return model


@dataclass
class _FusedLoss:
    """While it is on, the head hands on its input, and the loss does the head's work.

    No closures, which a deep copy of the model would share with the original.
    """

    on: bool = True

    def forward(self, model: nn.Module, plain: Any, *args: Any, **named: Any) -> Any:
        self.on = fused = model.training and named.get("labels") is not None
        try:
            output = plain(*args, **named)
        finally:
            self.on = False
        if fused and isinstance(output, tuple):
            return output[0], None, *output[2:]
        return type(output)(**{**output, "logits": None}) if fused else output

    def head(self, plain: Any, x: Tensor) -> Tensor:
        return x if self.on else plain(x)

    def loss(self, model: Any, plain: Any, *args: Any, **named: Any) -> Tensor:
        return _loss(model.lm_head, *args, **named) if self.on else plain(*args, **named)


def apply(
    model: Any,
    kernels: Collection[str],
    undo: list[Patch],
    loss: _FusedLoss | None = None,
    carries: bool = False,
) -> Counter[str]:
    """Returns how many places each kind of kernel has taken. `undo` gets what outlives `model`.

    If it `carries`, a layer leaves its last sum to the next norm, and so returns two tensors.
    """
    replaced, kind, summing = Counter[str](), _family(model), block_norm(model)
    code: Any = sys.modules.get(type(model).__module__)
    for path, module in model.named_modules() if kind in LIKE_LLAMA else ():
        # A user's class may have such a name too, and another forward.
        name = type(module).__name__ if type(module).__module__ == code.__name__ else ""
        inner = "layers." in path
        if "norm" in kernels and name.endswith("RMSNorm"):
            module.forward = partial(_norm, module, inner, summing)
            replaced["norm"] += 1
        if "norm" in kernels and name.endswith("DecoderLayer") and "forward" not in vars(module):
            module.forward = partial(_layer, module, carries)
        if "rope" in kernels and name.endswith("Attention") and "forward" not in vars(module):
            module.forward = partial(_attention, module, code.__name__, "linear" in kernels)
        if name.endswith("Attention"):
            follow_attention(module.o_proj)
        if "activation" in kernels and name.endswith("MLP") and model.config.hidden_act == "silu":
            module.forward = partial(_mlp, module, "linear" in kernels)
            replaced["activation"] += 1
        if "linear" in kernels and inner and type(module) is nn.Linear and not in_fp8(module):
            run_with(module, partial(Weights([module])))
            replaced["linear"] += 1
    if "rope" in kernels and kind in LIKE_LLAMA:
        undo.append(put(code, "apply_rotary_pos_emb", _rope))
        skip_search_for_packing(model.base_model, code, undo)
        replaced["rope"] = model.config.num_hidden_layers
    head = getattr(model, "lm_head", None)
    if "loss" in kernels and kind in PLAIN_LOSS and type(head) is nn.Linear:
        loss = loss or _FusedLoss()
        vars(head)["forward"] = partial(loss.head, head.forward)
        model.loss_function = partial(loss.loss, model, model.loss_function)
        replaced["loss"] = 1
    return replaced


def _family(model: Any) -> str | None:
    theirs = type(model).__module__.startswith("transformers.models.")
    return model.config.model_type if theirs else None


def _norm(norm: Any, inner: bool, summing: Any, x: Stream, with_sum: bool = False) -> Any:
    """Within a layer a matmul follows, so the result is cast for it here."""
    residual, x = x if isinstance(x, tuple) else (None, x)
    stream = x if residual is None else residual
    dtype, cast = torch.promote_types(stream.dtype, norm.weight.dtype), computed_in(stream)
    dtype = cast if inner and dtype == torch.float32 != cast else dtype
    own = summing if with_sum else norms.norm
    both = own(x, residual, None, norm.weight, None, norm.variance_epsilon, False, dtype)
    return both if with_sum else both[0]


def _are_ours(*layers: Any) -> bool:
    return all(getattr(own.forward, "func", None) is _norm and not has_hooks(own) for own in layers)


def _layer(layer: Any, carries: bool, hidden_states: Stream, *args: Any, **named: Any) -> Stream:
    """Its norms add to the residual stream."""
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    # Transformers' checkpointing is part of the class's forward.
    if args or layer.gradient_checkpointing or not _are_ours(first, second):
        whole = torch.add(*hidden_states) if isinstance(hidden_states, tuple) else hidden_states
        return type(layer).forward(layer, whole, *args, **named)
    normal, stream = first(hidden_states, with_sum=True)
    branch, _ = layer.self_attn(hidden_states=normal, **{"attention_mask": None} | named)
    normal, stream = second((stream, branch), with_sum=True)
    return (stream, layer.mlp(normal)) if carries else stream + layer.mlp(normal)


def _rope(q: Tensor, k: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    return (q, k) if cos is None or sin is None else rope(q, k, cos, sin)


class _Projected:
    """Stands for an attention in its own `forward`, which then finds its heads ready.

    So the cache, the mask and the choice of kernel stay those of Transformers' release.
    """

    def __init__(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> None:
        own = {
            "_attention": attention,
            "q_proj": lambda _: q.transpose(1, 2),
            "k_proj": lambda _: k.transpose(1, 2),
            "v_proj": lambda _: v.transpose(1, 2),
            "q_norm": lambda x: x,
            "k_norm": lambda x: x,
        }
        for name, value in own.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._attention, name, value)


def _attention(attention: Any, code: str, joins: bool, *args: Any, **named: Any) -> Any:
    """One matmul for the queries, keys and values, and one pass for their norms and RoPE."""
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    of_heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    joins = in_fp8(*layers) or (joins and not any(map(in_fp8, layers)))
    rotates = sys.modules[code].apply_rotary_pos_emb is _rope
    if args or not (joins and rotates and can_join(*layers) and _are_ours(*of_heads)):
        return type(attention).forward(attention, *args, **named)
    joined, size = Weights(layers)(named["hidden_states"]), attention.head_dim
    cos, sin = (own.unflatten(-1, (2, size // 2)) for own in named["position_embeddings"])
    count = layers[0].out_features // size
    if of_heads:
        gains, eps = (of_heads[0].weight, of_heads[1].weight), of_heads[0].variance_epsilon
        heads = split_norm_and_rope(joined, *gains, cos, sin, count, eps)
    else:
        heads = split_and_rope(joined, cos, sin, count, size)
    named["position_embeddings"] = None, None
    return type(attention).forward(_Projected(attention, *heads), **named)


def _mlp(mlp: Any, joins: bool, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj, mlp.up_proj
    if can_join(gate, up, mlp.down_proj) and (joins or in_fp8(gate, up)):
        return gated_mlp(Weights([gate, up]), mlp.down_proj, "silu", x)
    return mlp.down_proj(swiglu(gate(x), up(x)))


def _loss(
    head: Any, logits: Tensor, labels: Tensor, *_: Any, num_items_in_batch: Any = None,
    ignore_index: int = IGNORED, shift_labels: Tensor | None = None, **__: Any,
) -> Tensor:  # fmt: skip
    """`logits` are the head's inputs, since it has handed them on untouched."""
    if type(head) is not nn.Linear:
        raise TypeError(f"The fused loss needs a plain lm_head, and not {type(head).__name__}.")
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = linear_cross_entropy(
        logits, head.weight, shift_labels.to(logits.device), bias=head.bias,
        ignore_index=ignore_index, reduction="mean" if num_items_in_batch is None else "sum",
    )  # fmt: skip
    if num_items_in_batch is None:
        return loss
    return loss / torch.as_tensor(num_items_in_batch).to(loss.device)
