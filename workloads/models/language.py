"""What language models share."""

import torch
import torch.nn.functional as F

from ..base import WorkloadError


def mean_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # A mean in bfloat16 would move in steps of 0.06, so only the terms are left in it.
    terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return terms.float().mean()


def check_length(length: int, positions: int | None, name: str, key: str = "seq_len") -> None:
    if positions is not None and length > positions:
        raise WorkloadError(
            f"{key}={length} is beyond the {positions} positions of {name}. Add {key}={positions}"
        )
