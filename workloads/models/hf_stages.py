"""Cuts a decoder of Transformers into the stages of a pipeline."""

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..base import StageCosts, Staging, WorkloadError

_PARTS = ("embed_tokens", "layers", "norm")


class _Skipped(nn.Module):
    """Holds the place of another stage's layer, since masks are chosen by a layer's number."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: own for key, own in vars(layer).items() if isinstance(own, str)})

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return x


class HfStage(nn.Module):
    """It runs the model's own forward, on a copy that shares only this stage's layers with it."""

    def __init__(self, model: Any, blocks: range, first: bool, last: bool) -> None:
        super().__init__()
        self.first, self.last, stack = first, last, model.base_model
        layers = (own if n in blocks else _Skipped(own) for n, own in enumerate(stack.layers))
        inner = _with(
            stack,
            layers=nn.ModuleList(layers),
            embed_tokens=stack.embed_tokens if first else None,
            norm=stack.norm if last else nn.Identity(),
        )
        self.inner = _with(model, **{model.base_model_prefix: inner}) if last else inner

    def forward(self, x: Tensor, targets: Tensor | None) -> Tensor:
        given = {"input_ids" if self.first else "inputs_embeds": x}
        if self.last:
            return self.inner(**given, labels=targets).loss
        return self.inner(**given).last_hidden_state


def staging(model: Any, task: str, seq_len: int) -> Staging:
    name, stack = type(model).__name__, model.base_model
    if task != "causal_lm" or tuple(stack.config.base_model_pp_plan or ()) != _PARTS:
        raise WorkloadError(f"{name} is no decoder with a pp_plan, so it cannot be a pipeline")
    empty, x = HfStage(model, range(0), False, False), torch.randn(1, 2, stack.config.hidden_size)
    if next(empty.parameters(), None) is not None or not torch.equal(empty(x, None), x):
        raise WorkloadError(f"{name} computes outside its layers, so it cannot be a pipeline")
    # A token passes all of a dense weight, and of stacked experts only its own.
    config, weights = stack.config, list(stack.layers.parameters())
    stacked = getattr(config, "num_experts_per_tok", 1)
    passed = sum(own[0].numel() * stacked if own.ndim == 3 else own.numel() for own in weights)
    block = passed / len(stack.layers) + 2 * config.hidden_size * seq_len
    return Staging(
        config.hidden_size,
        partial(StageCosts.of, block, stack.embed_tokens.weight.numel()),
        partial(HfStage, model),
    )


def _with(module: nn.Module, **children: nn.Module | None) -> nn.Module:
    twin = copy.copy(module)
    vars(twin)["_modules"] = vars(module)["_modules"] | children
    # Liger puts a forward of its own on the instance.
    for name, own in vars(module).items():
        if isinstance(own, MethodType) and own.__self__ is module:
            vars(twin)[name] = MethodType(own.__func__, twin)
    return twin
