"""What language models share."""

import torch
import torch.nn.functional as F

from ..base import WorkloadError


def mean_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # A mean in bfloat16 would move in steps of 0.06, so only the terms are left in it.
    terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return terms.float().mean()


def check_length(seq_len: int, positions: int | None, name: str) -> None:
    if positions is not None and seq_len > positions:
        raise WorkloadError(
            f"seq_len={seq_len} is beyond the {positions} positions of {name}. "
            f"Add seq_len={positions}"
        )
