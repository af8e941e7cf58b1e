"""What language models share: synthetic token batches, the loss, and a FLOP count by weights."""

import math
import random
from collections.abc import Callable, Generator, Iterator
from dataclasses import astuple

import torch
import torch.nn.functional as F
from torch import nn

from ..base import Batch, BuildRequest, Flops, WorkloadError, derive_seed
from .base import LanguageSpec


def mean_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    # A mean in bfloat16 would move in steps of 0.06, so only the terms are left in it.
    terms = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return terms.float().mean()


def token_batches(request: BuildRequest, vocab_size: int) -> tuple[Batch, ...]:
    """This rank's micro-batches of (tokens, next tokens).

    Each sequence of the global batch has its own seed, so the batch is the same however it is split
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


def fresh_tokens(
    spec: LanguageSpec, request: BuildRequest, vocab_size: int
) -> Generator[Batch, None, None] | None:
    """The micro-batches of later steps, if the spec asks for new ones."""
    rows, longest, seed = request.batch_size, request.seq_len, request.data_seed
    assert rows is not None and longest is not None

    def batches() -> Generator[Batch, None, None]:
        lengths, generator = random.Random(seed), torch.Generator(request.device).manual_seed(seed)
        while True:
            shape = rows, lengths.randint(spec.min_seq_len or longest, longest) + 1
            tokens = torch.randint(vocab_size, shape, generator=generator, device=request.device)
            yield Batch((tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()))

    return batches() if spec.fresh_batches or spec.min_seq_len else None


def at_any_length(flops: Callable[[int], Flops | None]) -> Callable[[int], Flops] | None:
    """The same without the module, which will be sharded. Counts are a x length + b x length^2."""
    one, two = flops(1), flops(2)
    if one is None or two is None:
        return None
    return lambda length: Flops(
        *(
            first * length + (second - 2 * first) * math.comb(length, 2)
            for first, second in zip(astuple(one), astuple(two), strict=True)
        )
    )


def check_length(seq_len: int, positions: int | None, name: str) -> None:
    if positions is not None and seq_len > positions:
        raise WorkloadError(f"seq_len={seq_len} is beyond the {positions} positions of {name}")


def count_flops(
    module: nn.Module, attention_width: int, expert_share: float, rows: int, seq_len: int
) -> Flops:
    """As for the built-in models. `attention_width` is the sum over all layers.

    A frozen weight costs half as much in backward, since only its input gets a gradient.
    """
    forward = 4.0 * attention_width * seq_len
    backward = 2 * forward
    for name, weight in _matrices(module):
        routed = ".experts." in name and "shared" not in name
        product = 2 * weight.numel() * (expert_share if routed else 1)
        forward, backward = forward + product, backward + product * (1 + weight.requires_grad)
    return Flops(round(forward * rows * seq_len), round(backward * rows * seq_len))


def _matrices(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """A tied weight counts where it is the head, and not where it is looked up."""
    for path, owner in module.named_modules():
        if not isinstance(owner, nn.Embedding):
            for name, weight in owner.named_parameters(recurse=False):
                if weight.ndim > 1 and "bias" not in name:
                    yield f"{path}.{name}", weight
