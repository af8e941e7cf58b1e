"""Puts the project's kernels into the models of Transformers whose code they are known to match."""

import sys
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..workloads.kernels.activations import swiglu
from ..workloads.kernels.linear_entropy import linear_cross_entropy
from ..workloads.kernels.norms import rms_norm
from ..workloads.kernels.rotary import rope
from .patches import Patch

LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3")
# These do nothing to their logits between the head and the loss.
PLAIN_LOSS = (*LIKE_LLAMA, "gpt2")
IGNORED = -100


def apply(model: Any, kernels: Collection[str], undo: list[Patch]) -> Counter[str]:
    """Returns how many places each kind of kernel has taken. `undo` gets what outlives `model`."""
    replaced, source = Counter[str](), type(model).__module__
    kind = model.config.model_type if source.startswith("transformers.models.") else None
    for module in model.modules() if kind in LIKE_LLAMA else ():
        name = type(module).__name__
        if "norm" in kernels and name.endswith("RMSNorm"):
            module.forward = partial(_norm, module)
            replaced["norm"] += 1
        if "activation" in kernels and name.endswith("MLP") and model.config.hidden_act == "silu":
            module.forward = partial(_mlp, module)
            replaced["activation"] += 1
    if "rope" in kernels and kind in LIKE_LLAMA:
        code: Any = sys.modules[source]
        undo.append(Patch(code, "apply_rotary_pos_emb", code.apply_rotary_pos_emb, rope))
        code.apply_rotary_pos_emb = rope
        replaced["rope"] = model.config.num_hidden_layers
    head = getattr(model, "lm_head", None)
    if "loss" in kernels and kind in PLAIN_LOSS and type(head) is nn.Linear:
        vars(head)["forward"] = lambda x: x
        model.loss_function = partial(_loss, head)
        replaced["loss"] = 1
    return replaced


def _norm(norm: Any, x: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, norm.weight.dtype)
    return rms_norm(x, norm.weight, eps=norm.variance_epsilon, dtype=dtype)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _loss(head: Any, logits: Tensor, labels: Tensor, **_: Any) -> Tensor:
    """`logits` are the head's inputs, since it has handed them on untouched."""
    following = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
    return linear_cross_entropy(logits, head.weight, following, bias=head.bias)
