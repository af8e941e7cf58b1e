"""Weights as DTensors, for FSDP, optimizers and clipping. Layers compute on the local parts."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from .. import torch_internals

T = TypeVar("T", bound=Tensor)


def distribute(owner: nn.Module, name: str, mesh: DeviceMesh, placement: Placement) -> None:
    """Every rank has the same values, or none yet, so nothing is sent."""
    if (weight := getattr(owner, name, None)) is not None:
        split = distribute_tensor(weight.data, mesh, [placement], src_data_rank=None)
        setattr(owner, name, nn.Parameter(split, weight.requires_grad))


class LocalView:
    """Stands for a layer in its own `forward`, which then finds this rank's part of each weight."""

    def __init__(self, layer: Any, with_bias: bool = True) -> None:
        self._layer, self.weight = layer, torch_internals.local_weight(layer.weight)
        bias = getattr(layer, "bias", None) if with_bias else None
        self.bias = None if bias is None else torch_internals.local_weight(bias)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def compute_locally(layer: nn.Module) -> None:
    """An executor's kernel that `takes_shards` stays in the layer."""
    forward: Any = type(layer).forward
    if not getattr(layer, "takes_shards", False):
        layer.forward = lambda *args: forward(LocalView(layer), *args)


def local(weight: Any) -> Any:
    """This rank's part of a weight that tensor parallelism has split, with its gradient."""
    return torch_internals.local_weight(weight) if isinstance(weight, DTensor) else weight


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    plain: Any = tensor.detach()
    return plain.to_local() if isinstance(plain, DTensor) else plain


def by_mesh(tensors: Iterable[T]) -> list[list[T]]:
    """One foreach kernel takes only plain tensors, or DTensors of one mesh."""
    groups: dict[Any, list[T]] = {}
    for tensor in tensors:
        groups.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(groups.values())


def clip_gradients(
    weights: Sequence[Tensor], limit: float, stages: DeviceMesh | None, counted_elsewhere: Any
) -> None:
    groups = by_mesh(weights)
    if len(groups) == 1 and stages is None:
        torch.nn.utils.clip_grad_norm_(weights, limit)
        return
    norm = gradient_norm(weights, stages, counted_elsewhere)
    for group in groups:
        torch.nn.utils.clip_grads_with_norm_(group, limit, norm)


def gradient_norm(
    weights: Sequence[Tensor], stages: DeviceMesh | None, counted_elsewhere: Any
) -> Tensor:
    """Of the whole model, of which each rank along `stages` has other weights."""
    counted = (own.grad for own in weights if own.grad is not None and own is not counted_elsewhere)
    norms = map(torch.nn.utils.get_total_norm, by_mesh(counted))
    whole = [own.full_tensor() if isinstance(own, DTensor) else own for own in norms]
    square = sum((own.float().square() for own in whole), torch.zeros((), device=weights[0].device))
    if stages is not None:
        dist.all_reduce(square, group=stages.get_group())
    return square.sqrt()
