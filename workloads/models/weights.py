"""Random weights that depend on a parameter's name alone, and modules that do not have any yet."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..base import derive_seed


def initialise(seed: int, layers: int, name: str, tensor: Tensor) -> None:
    """Fills the parameter called `name` as GPT-2 does, from a seed of its own."""
    if name.endswith("bias") or ".lora_B." in name:
        tensor.zero_()
    elif tensor.ndim == 1:
        tensor.fill_(1.0)
    else:
        depth = 2 * layers if name.endswith("project.weight") else 1
        generator = torch.Generator(tensor.device).manual_seed(derive_seed(seed, name))
        tensor.normal_(std=0.02 / math.sqrt(depth), generator=generator)


@contextmanager
def weightless() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers keep what their code computes."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Not the buffers: rotary frequencies must stay in float32."""
    cast_floating(module.parameters(), dtype)


def cast_floating(tensors: Iterable[Tensor], dtype: torch.dtype) -> None:
    """In place. Module.to(dtype) would also make complex tensors real."""
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
