"""Synthetic batches for language models."""

import torch
import torch.nn.functional as F

from ..base import Batch, BuildRequest
from ..seeds import derive_seed


def mean_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # A mean in bfloat16 would move in steps of 0.06, so only the terms are left in it.
    terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return terms.float().mean()


def token_batches(request: BuildRequest, vocab_size: int) -> tuple[Batch, ...]:
    """This rank's micro-batches of (tokens, next tokens).

    Each row of the global batch has its own seed, so the batch is the same however it is split
    between ranks and micro-batches, and no rank has to make all of it.
    """
    assert request.batch_size is not None and request.seq_len is not None
    shape = (request.seq_len + 1,)
    rows = []
    for row in request.rows:
        generator = torch.Generator().manual_seed(derive_seed(request.seed, f"row {row}"))
        rows.append(torch.randint(vocab_size, shape, generator=generator))
    return tuple(
        Batch((part[:, :-1].contiguous(), part[:, 1:].contiguous()))
        for part in torch.stack(rows).to(request.device).split(request.batch_size)
    )
