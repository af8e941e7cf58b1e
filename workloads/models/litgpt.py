"""LitGPT's own model code, for any of its configs."""

import difflib
from functools import partial
from typing import Any

import litgpt
from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure, WorkloadError
from .language import (
    at_any_length,
    check_length,
    count_flops,
    fresh_tokens,
    mean_cross_entropy,
    token_batches,
)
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
    width = config.n_layer * config.n_head * config.head_size
    share = config.n_expert_per_token / config.n_expert if config.n_expert else 1.0
    flops = partial(count_flops, gpt, width, share, request.batch_size)
    return Model(
        module=WithLoss(gpt),
        batches=token_batches(request, config.vocab_size),
        structure=Structure(blocks=tuple(gpt.transformer.h)),
        rows=request.batch_size,
        seq_len=request.seq_len,
        flops=flops(request.seq_len),
        initialise=partial(initialise, request.seed, config.n_layer),
        stream=fresh_tokens(spec, request, config.vocab_size),
        flops_at=at_any_length(flops),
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
