"""Where Liger's kernels go in the built-in transformers, and in those of Transformers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..workloads.base import Model, WorkloadError
from ..workloads.models import decoder, gpt2, mlps
from ..workloads.ops.packages import liger, load
from .base import Hooks
from .patches import Patch, patches_by, undone_afterwards

# Our names for the switches of Liger's patches for Transformers.
_SWITCHES = {
    "norm": ("rms_norm", "layer_norm"),
    "activation": ("swiglu", "geglu"),
    "rope": ("rope",),
    "loss": ("fused_linear_cross_entropy",),
}


def patched(kernels: Sequence[str], base: Hooks) -> Hooks:
    replaced: Counter[str] = Counter()
    undo: list[Patch] = []

    def rewrite(model: Model) -> None:
        if not _patch_transformers(model.module, kernels, replaced, undo):
            for module in model.module.modules():
                replaced.update(name for name in kernels if _PATCHES[name](module))
        if not replaced:
            raise WorkloadError(f"Liger has nothing to replace in this model: {', '.join(kernels)}")
        if base.rewrite is not None:
            base.rewrite(model)

    return replace(
        base,
        rewrite=rewrite,
        builds_kernels=True,
        context=lambda: undone_afterwards(undo),
        stats=lambda: dict(replaced),
    )


def _norm(module: Any) -> bool:
    api = liger()
    if type(module) not in (nn.RMSNorm, nn.LayerNorm) or len(module.normalized_shape) > 1:
        return False
    if type(module) is nn.RMSNorm and module.weight is not None:
        vars(module)["forward"] = lambda x: api.liger_rms_norm(
            x, module.weight, module.eps or torch.finfo(torch.float32).eps, in_place=False
        )
    elif getattr(module, "bias", None) is not None:
        vars(module)["forward"] = lambda x: api.liger_layer_norm(
            x, module.weight, module.bias, module.eps
        )
    return "forward" in vars(module)


def _activation(module: Any) -> bool:
    if isinstance(module, mlps.Gated | mlps.Experts):
        gelu = getattr(module, "gelu", False)
        function = liger().liger_geglu if gelu else liger().liger_swiglu
        vars(module)["activate"] = lambda *inputs: function(*map(_expendable, inputs))
    return "activate" in vars(module)


def _expendable(x: Tensor) -> Tensor:
    """Liger's backward writes into its inputs, and a benchmark of this part alone reuses them."""
    return x.clone() if x.is_leaf and x.requires_grad and torch.is_grad_enabled() else x


def _rope(module: Any) -> bool:
    rope = liger().liger_rope

    def apply_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope(q, k, *(torch.cat([half, half], -1)[None] for half in (cos, sin)))

    if isinstance(module, decoder.Attention) and module.rotates_whole_heads:
        vars(module)["apply_rope"] = apply_rope
    return "apply_rope" in vars(module)


def _loss(module: Any) -> bool:
    fused = liger().liger_fused_linear_cross_entropy

    def loss(x: Tensor, targets: Tensor) -> Tensor:
        return fused(module.norm(x).flatten(0, 1), module.head.weight, targets.flatten())

    if isinstance(module, decoder.Decoder | gpt2.Gpt2) and hasattr(module, "head"):
        vars(module)["loss"] = loss
    return "loss" in vars(module)


_PATCHES = {"norm": _norm, "activation": _activation, "rope": _rope, "loss": _loss}


def _patch_transformers(
    module: nn.Module, kernels: Sequence[str], replaced: Counter[str], undo: list[Patch]
) -> bool:
    """Applies Liger's own patch, if it has one. That also changes Transformers' modules."""
    kind = getattr(getattr(module, "config", None), "model_type", None)
    patches = load("liger", ".transformers.monkey_patch") if kind else None
    if patches is None or kind not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
        return False
    forwards = {part: part.forward for part in module.modules()}
    off = {switch: False for name in _SWITCHES.keys() - set(kernels) for switch in _SWITCHES[name]}
    undo += patches_by(partial(patches._apply_liger_kernel_to_instance, module, **off), module)
    replaced.update(patch.name for patch in undo if not isinstance(patch.old, type))
    replaced.update(type(part).__name__ for part, old in forwards.items() if part.forward != old)
    return True
