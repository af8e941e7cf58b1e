"""Activation checkpointing, block by block."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

# Costly to compute and small to keep. Everything else is recomputed under `selective`.
KEPT_OPERATORS = (
    "mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "joined_linear", "attention",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention",
)  # fmt: skip
# Under per_op, every second one of these is computed again, and these collectives are not repeated.
MATMULS = ("mm", "addmm", "_scaled_mm", "_grouped_mm", "joined_linear")
COLLECTIVES = ("reduce_scatter_tensor", "all_to_all_single")


def apply_checkpointing(module: nn.Module, blocks: Sequence[nn.Module], kind: str) -> None:
    """Replaces each block's forward in place, so that its names, class and hooks stay."""
    parts: list[Any] = list(module.modules())
    for part in parts:
        # A Transformers model would append to its key-value cache again when it recomputes.
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False
        # An in-place activation would overwrite the output that was kept.
        if kind != "full" and getattr(part, "inplace", None) is True:
            part.inplace = False
    for block in blocks:
        _checkpoint(block, kind)


def _checkpoint(block: nn.Module, kind: str) -> None:
    inner = block.forward

    # Functions of our own, as torch.compile skips a frame that starts in `checkpoint` itself.
    def full(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, **kwargs)

    def selective(*args: Any, **kwargs: Any) -> Any:
        # Made in this frame: Dynamo cannot trace a context_fn that comes from outside it.
        contexts = partial(create_selective_checkpoint_contexts, _policy)
        return checkpoint(inner, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    def per_op(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, context_fn=_per_op_contexts, **kwargs)

    block.forward = {"full": full, "selective": selective, "per_op": per_op}[kind]


def _per_op_contexts() -> Any:
    matmuls = Counter[bool]()

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = operator.__name__.partition(".")[0]
        matmuls[context.is_recompute] += name in MATMULS
        if name in MATMULS and matmuls[context.is_recompute] % 2 == 0:
            return CheckpointPolicy.PREFER_RECOMPUTE
        return CheckpointPolicy.MUST_SAVE if name in COLLECTIVES else _policy(context, operator)

    return create_selective_checkpoint_contexts(policy)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    kept = operator.__name__.partition(".")[0] in KEPT_OPERATORS
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE
