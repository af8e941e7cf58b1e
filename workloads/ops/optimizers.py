"""One step of an optimizer of torch.optim, in each of its implementations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import Batch
from .base import Managed, Operator, OpRequest, Unsupported
from .inputs import Maker
from .specs import OptimizerSpec

# Large enough that a missing update shows in bfloat16.
LEARNING_RATE = 0.25
# The tensors of a parameter's size that an optimizer keeps, with torch's default arguments.
STATES = {
    "sgd": 0, "adagrad": 1, "rmsprop": 1, "asgd": 1, "adam": 2, "adamw": 2, "adamax": 2,
    "adadelta": 2, "nadam": 2, "radam": 2, "rprop": 2,
}  # fmt: skip


def optimizer_class(name: str) -> Any:
    return next(getattr(torch.optim, own) for own in torch.optim.__all__ if own.lower() == name)


def implementation(name: str) -> dict[str, bool]:
    """The arguments that choose `single`, `foreach` or `fused`."""
    return {"fused": True} if name == "fused" else {"foreach": name == "foreach"}


def build(spec: OptimizerSpec, request: OpRequest) -> Operator:
    make, count = Maker(request), spec.tensors
    if spec.algorithm not in STATES:
        raise Unsupported(f"op.algorithm is one of {', '.join(STATES)}")
    tensors = tuple(make.normal(*make.shape) for _ in range(2 * count))

    def variant(name: str) -> Managed:
        held: list[Any] = []

        def step(*tensors: Tensor) -> tuple[Tensor, ...]:
            weights = tensors[:count]
            if not held:
                for weight, gradient in zip(weights, tensors[count:], strict=True):
                    weight.grad = gradient
                options = implementation(name)
                held.append(optimizer_class(spec.algorithm)(weights, lr=LEARNING_RATE, **options))
            held[0].step()
            return weights

        return Managed(step, consumes_inputs=True, reset=held.clear)

    return Operator(
        variants={name: partial(variant, name) for name in spec.variants},
        inputs=Batch(tensors),
        differentiable=(),
        # Weights and state are read and written, and gradients read.
        forward_bytes=count * tensors[0].nbytes * (3 + 2 * STATES[spec.algorithm]),
    )
