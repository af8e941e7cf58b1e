"""An embedding that shares its weight with the head, and adds its gradient to the head's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return F.embedding(tokens, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_weight: Tensor) -> tuple[None, Tensor]:
        add = d_weight.index_add if torch.compiler.is_compiling() else d_weight.index_add_
        return None, add(0, ctx.saved_tensors[0].flatten(), d_rows.flatten(0, -2))


def tied_lookup(tokens: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' rows, and the weight for the fused loss alone, whose gradient is changed."""
    return _Lookup.apply(tokens, weight)
