"""Random inputs that depend only on the seed, and the pieces that every family uses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base import Flops
from .base import Managed, OpRequest, Variant


class Maker:
    """On the meta device it makes only shapes, from which the memory needed is known in advance."""

    def __init__(self, request: OpRequest) -> None:
        assert request.shape is not None and request.dtype is not None
        self.device, self.dtype, self.shape = request.device, request.dtype, request.shape
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self.meta = self.device.type == "meta"
        self._random = None if self.meta else torch.Generator(self.device).manual_seed(request.seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        """Integers are from 1 to 7 instead, which no operator refuses."""
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        if self.meta:
            return tensor
        if self.dtype == torch.bool:
            return tensor.random_(generator=self._random)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.random_(1, 8, generator=self._random)
        return tensor.normal_(mean, std, generator=self._random)

    def positive(self, *shape: int) -> Tensor:
        """Floats between 0.1 and 0.9, the domain of log, sqrt and acos alike."""
        if self.meta or not self.dtype.is_floating_point:
            return self.normal(*shape)
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        return tensor.uniform_(0.1, 0.9, generator=self._random)

    def weight(self, *shape: int) -> Tensor:
        """Scaled so that a matmul with it keeps the size of its input."""
        return self.normal(*shape, std=1 / math.sqrt(shape[-1]))

    def indices(self, count: int, below: int) -> Tensor:
        tensor = torch.empty(count, dtype=torch.long, device=self.device)
        return tensor if self.meta else tensor.random_(below, generator=self._random)


def compiled(variant: Variant) -> Managed:
    function = variant.function

    # A frame of our own: Dynamo skips one that starts in torch's code.
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return Managed(
        torch.compile(call, dynamic=False),
        consumes_inputs=variant.consumes_inputs,
        gradients_in_forward=variant.gradients_in_forward,
        compiled=True,
    )


def eager_and_compiled(
    function: Callable[..., Any], consumes_inputs: bool = False, /, **more: Callable[[], Variant]
) -> dict[str, Callable[[], Variant]]:
    eager = Variant(function, consumes_inputs=consumes_inputs)
    return {"eager": lambda: eager, "compile": lambda: compiled(eager), **more}


def matmul_flops(forward: int) -> Flops:
    """Backward repeats a matmul once for each of its two operands."""
    return Flops(forward, 2 * forward)
