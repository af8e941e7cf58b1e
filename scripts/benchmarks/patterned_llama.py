"""A cut-down Llama, and fresh batches with a pattern to learn. See sharded_training.py."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.workloads.models.decoder import Decoder
from orchestrator.workloads.models.specs import DecoderSpec

VOCAB, NOISE = 4096, 0.1


def batches(batch_size: int, seq_len: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence counts on by a stride of its own, which takes attention to find."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        start, stride = torch.randint(VOCAB, (2, batch_size, 1), generator=generator)
        tokens = (start + (1 + stride % 8) * torch.arange(seq_len + 1)) % VOCAB
        noisy = torch.rand(tokens.shape, generator=generator) < NOISE
        tokens = torch.where(noisy, torch.randint(VOCAB, tokens.shape, generator=generator), tokens)
        yield tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def make(batch_size: int, seq_len: int, data_rank: int) -> Any:
    spec = DecoderSpec(layers=4, width=512, heads=4, kv_heads=2, mlp_width=1792, vocab_size=VOCAB)
    return Decoder(spec), batches(batch_size, seq_len, int(torch.randint(2**30, ())) + data_rank)
