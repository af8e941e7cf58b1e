"""Synthetic batches for language models."""

import torch

from ..base import Batch, Request
from ..seeds import derive_seed


def token_batches(request: Request, vocab_size: int) -> tuple[Batch, ...]:
    """This rank's micro-batches of (tokens, next tokens).

    Each row of the global batch has its own seed, so the batch is the same however it is split
    between ranks and micro-batches, and no rank has to make all of it.
    """
    assert request.batch_size is not None and request.seq_len is not None
    shape = (request.seq_len + 1,)
    count = request.batch_size * request.micro_batches
    rows = []
    for row in range(request.rank * count, (request.rank + 1) * count):
        generator = torch.Generator().manual_seed(derive_seed(request.seed, f"row {row}"))
        rows.append(torch.randint(vocab_size, shape, generator=generator))
    return tuple(
        Batch((part[:, :-1].contiguous(), part[:, 1:].contiguous()))
        for part in torch.stack(rows).to(request.device).split(request.batch_size)
    )
