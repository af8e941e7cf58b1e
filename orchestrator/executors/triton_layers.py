"""Runs linear layers on the project's kernels: joined, in FP8, or from a copy in bfloat16.

With a copy, which the optimizer keeps, the matmuls and the gradients are those of autocast, which
also rounds a gradient to bfloat16.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..parallel.dtensors import local
from ..workloads.kernels import activations, adamw, linear, norms, remaking
from ..workloads.kernels.fp8_linear import fp8_gated, fp8_linear
from ..workloads.kernels.internals import has_hooks


class Weights:
    """Those of the linear layers on one input."""

    def __init__(self, layers: Sequence[Any], takes_gradient: bool = True) -> None:
        self.layers, self._takes_gradient = layers, takes_gradient
        self.copy: Tensor | None = None

    def __call__(self, x: Tensor, with_bias: bool = True, largest: Tensor | None = None) -> Tensor:
        """The layers' outputs side by side. `largest` is the largest magnitude in `x`."""
        biases = [local(own.bias) for own in self.layers if with_bias and own.bias is not None]
        bias = torch.cat(biases) if biases[1:] else biases[0] if biases else None
        return self.linear(x, bias, largest)

    def linear(self, x: Tensor, bias: Tensor | None, largest: Tensor | None = None) -> Tensor:
        if self.copy is not None:
            return F.linear(x, self.copy, bias)
        weights = [local(layer.weight) for layer in self.layers]
        if in_fp8(*self.layers):
            return fp8_linear(x, weights, bias, largest)
        return linear.linear(x, weights, bias)

    def make_copy(self) -> dict[Tensor, Tensor]:
        """Each weight's part of it, which whoever changes the weight must keep up to date."""
        weights = [layer.weight for layer in self.layers]
        if not all(weight.requires_grad and adamw.is_large(weight) for weight in weights):
            return {}
        self.copy = torch.cat([weight.detach().bfloat16() for weight in weights])
        parts = self.copy.detach().split(list(map(len, weights)))
        if self._takes_gradient:
            for weight in weights:
                weight.grad_dtype = None
            hook = partial(_hand_on, weights)
            self.copy.requires_grad_().register_post_accumulate_grad_hook(hook)
        return dict(zip(weights, parts, strict=True))


def _hand_on(weights: Sequence[Tensor], copy: Tensor) -> None:
    """A weight's gradient stays in bfloat16, unless another one is added to it."""
    assert copy.grad is not None
    parts, copy.grad = copy.grad.split(list(map(len, weights))), None
    for weight, part in zip(weights, parts, strict=True):
        weight.grad = part if weight.grad is None else weight.grad.float().add_(part)


def run_with(layer: nn.Module, forward: Any) -> None:
    """`forward` finds a rank's own part of the weights, so tensor parallelism leaves it there."""
    vars(layer).update(forward=forward, takes_shards=True)


def can_join(*layers: Any) -> bool:
    """An adapter, a hook or another `forward` may have come after the patch, and must still run."""

    def is_plain(layer: Any) -> bool:
        own = getattr(layer.forward, "func", None)
        ours = "forward" not in vars(layer) or isinstance(own, Weights) or own is _on_kept
        return type(layer) is nn.Linear and ours and not has_hooks(layer)

    return all(map(is_plain, layers)) and len({layer.bias is None for layer in layers}) == 1


def use_fp8(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        vars(layer)["in_fp8"] = True
        run_with(layer, partial(Weights([layer])))


def in_fp8(*layers: Any) -> bool:
    return all(getattr(layer, "in_fp8", False) for layer in layers)


def block_norm(model: nn.Module) -> Callable[..., tuple[Tensor, Tensor]]:
    """For a norm whose result goes to linear layers of its own block."""
    return remaking.norm if any(map(in_fp8, model.modules())) else norms.norm


def follow_attention(layer: Any) -> None:
    """Attention keeps its output for backward, so an FP8 layer needs no copy of that."""
    if in_fp8(layer):
        run_with(layer, partial(_on_kept, Weights([layer])))


def _on_kept(weights: Weights, x: Tensor, **named: Any) -> Tensor:
    return weights(remaking.remakeable(x, lambda kept: kept, x), **named)


def gated_mlp(first: Weights, last: nn.Module, kind: str, x: Tensor) -> Tensor:
    """`first` are the gate's weights and the values'."""
    gate, up = first.layers
    if gate.bias is None and in_fp8(gate, up, last):
        hidden, largest = fp8_gated(x, local(gate.weight), local(up.weight), kind)
        return last(hidden, largest=largest)
    return last(activations.gated(first(x), None, kind))
