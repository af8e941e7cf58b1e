"""Activation checkpointing of one block."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

# Costly to compute and small to keep. Everything else is recomputed under `selective`.
KEPT_OPERATORS = (
    "mm", "addmm", "bmm", "baddbmm", "convolution",
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention",
)  # fmt: skip


def apply_checkpointing(block: nn.Module, kind: str) -> None:
    """Replaces the block's forward in place, so that its names, class and hooks stay."""
    contexts: Any = noop_context_fn
    if kind == "selective":
        kept = [getattr(torch.ops.aten, name).default for name in KEPT_OPERATORS]
        contexts = partial(create_selective_checkpoint_contexts, kept)
    inner = block.forward

    # A function of our own, as torch.compile skips a frame that starts in `checkpoint` itself.
    def forward(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    block.forward = forward
