"""LitGPT's own model code, for any of its configs."""

import difflib
from functools import partial
from typing import Any

import litgpt
from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure, WorkloadError
from .language import (
    check_length,
    mean_cross_entropy,
)
from .samples import batch_at, fixed_batches, fresh_batches, tokens
from .specs import LitGptSpec
from .weights import cast_parameters, initialise, weightless


class WithLoss(nn.Module):
    def __init__(self, gpt: nn.Module) -> None:
        super().__init__()
        self.gpt = gpt

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return mean_cross_entropy(self.gpt(tokens), targets)


def build(spec: LitGptSpec, request: BuildRequest) -> Model:
    assert request.batch_size is not None and request.seq_len is not None
    gpt = skeleton(spec)
    config = gpt.config
    check_length(request.seq_len, config.block_size, spec.id)
    gpt.max_seq_length = request.seq_len
    cast_parameters(gpt, request.dtype)
    return Model(
        module=WithLoss(gpt),
        batches=fixed_batches(request, tokens(config.vocab_size)),
        structure=Structure(blocks=tuple(gpt.transformer.h)),
        rows=request.batch_size,
        seq_len=request.seq_len,
        initialise=partial(initialise, request.seed, config.n_layer),
        stream=fresh_batches(spec, request, tokens(config.vocab_size)),
        batch_at=partial(batch_at, request, tokens(config.vocab_size)),
    )


def skeleton(spec: LitGptSpec) -> Any:
    names = {name.lower(): name for name in litgpt.config.name_to_config}
    name = names.get(spec.id.lower().rpartition("/")[2])
    if name is None:
        near = difflib.get_close_matches(spec.id.lower(), names, cutoff=0.4)
        hint = f". The nearest are {', '.join(names[each] for each in near)}" if near else ""
        raise WorkloadError(f"LitGPT has no config called {spec.id}{hint}")
    changes = {"n_layer": spec.layers, "bias": spec.bias}
    config = litgpt.Config.from_name(name, **{k: v for k, v in changes.items() if v is not None})
    with weightless():
        return litgpt.GPT(config)
