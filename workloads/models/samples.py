"""Synthetic batches from a function that draws samples."""

import random
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..base import Batch, BuildRequest, derive_seed
from ..usercalls import map_tensors, tensors_in
from .base import LanguageSpec, SyntheticSpec


@dataclass(frozen=True)
class Draw:
    """Random tensors for `rows` samples. `length` is that of a sequence, if the model has any."""

    generator: torch.Generator
    dtype: torch.dtype
    rows: int
    length: int

    def integers(self, below: int, *shape: int) -> Tensor:
        on = self.generator.device
        return torch.randint(below, (self.rows, *shape), generator=self.generator, device=on)

    def normal(self, *shape: int) -> Tensor:
        on = self.generator.device
        return torch.randn(self.rows, *shape, generator=self.generator, device=on).to(self.dtype)


Sampler = Callable[[Draw], Batch]


def fixed_batches(request: BuildRequest, sample: Sampler) -> tuple[Batch, ...]:
    """This rank's micro-batches.

    Each sample of the global batch has its own seed, so the batch is the same however it is split
    between ranks and micro-batches, and no rank has to make all of it.
    """
    assert request.batch_size is not None
    seeds = (derive_seed(request.seed, f"row {row}") for row in request.rows)
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    rows = [sample(Draw(own, request.dtype, 1, request.seq_len or 0)) for own in generators]
    starts = range(0, len(rows), request.batch_size)
    return tuple(_joined(rows[at : at + request.batch_size], request.device) for at in starts)


def batch_at(request: BuildRequest, sample: Sampler, length: int) -> Batch:
    """A micro-batch on the CPU."""
    return sample(Draw(torch.Generator(), request.dtype, request.batch_size or 0, length))


def fresh_batches(
    spec: SyntheticSpec, request: BuildRequest, sample: Sampler
) -> Generator[Batch, None, None] | None:
    """The micro-batches of later steps, if the spec asks for new ones."""
    rows, longest, seed = request.batch_size or 0, request.seq_len or 0, request.data_seed
    shortest = spec.min_seq_len if isinstance(spec, LanguageSpec) else None

    def batches() -> Generator[Batch, None, None]:
        lengths, generator = random.Random(seed), torch.Generator(request.device).manual_seed(seed)
        while True:
            yield sample(
                Draw(generator, request.dtype, rows, lengths.randint(shortest or longest, longest))
            )

    return batches() if spec.fresh_batches or shortest else None


def images(size: tuple[int, ...], classes: int, channels_last: bool) -> Sampler:
    """Pairs of an image and its class."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return lambda draw: Batch(
        (draw.normal(*size).contiguous(memory_format=layout), draw.integers(classes))
    )


def tokens(vocab_size: int) -> Sampler:
    """Pairs of tokens and the next tokens."""

    def sample(draw: Draw) -> Batch:
        drawn = draw.integers(vocab_size, draw.length + 1)
        return Batch((drawn[:, :-1].contiguous(), drawn[:, 1:].contiguous()))

    return sample


def _joined(rows: list[Batch], device: torch.device) -> Batch:
    columns = zip(*map(tensors_in, rows), strict=True)
    like = rows[0].args, dict(rows[0].kwargs)
    return Batch(*map_tensors(lambda _: torch.cat(next(columns)).to(device), like))
