"""Tensor parallelism for the built-in transformers, as in Megatron.

Weights are DTensors and activations are plain. Between the layers that are split, a rank holds its
part of the sequence, or in generation, where one token cannot be split, all of it.
"""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from ..torch_internals import local_weight
from ..workloads.base import Splits
from .collectives import Gather, Group, ScatterSum
from .dtensors import LocalView, compute_locally, distribute, own_part

Initialise = Callable[[str, Tensor], None]


def split_tensors(module: Any, splits: Splits, mesh: DeviceMesh, generates: bool) -> list[str]:
    """Returns the weights that every rank has whole, and applies to its own tokens or heads."""
    holders: dict[int, list[nn.Module]] = {}
    for owner in module.modules():
        if isinstance(weight := getattr(owner, "weight", None), nn.Parameter):
            holders.setdefault(id(weight), []).append(owner)
    splitter = _Splitter(mesh, Group.of(mesh), generates)
    for path, owner in list(module.named_modules()):
        for pattern, role in splits.roles.items():
            if fnmatchcase(path, pattern):
                getattr(splitter, role)(owner)
    for first, *others in holders.values():
        for other in others:
            other.weight = first.weight
    module.loss = lambda x, targets: _CrossEntropy.apply(
        module.head(module.norm(x)).flatten(0, 1), targets.flatten(), splitter.group
    ).mean()
    named = module.named_parameters()
    return [name for name, own in named if getattr(own, "placements", None) == (Replicate(),)]


class _Splitter:
    """Each role of `Splits` is a method, which changes a layer in place."""

    def __init__(self, mesh: DeviceMesh, group: Group, generates: bool) -> None:
        self._mesh, self.group, self._generates = mesh, group, generates

    def tokens(self, table: Any, sequence_dim: int = 1) -> None:
        distribute(table, "weight", self._mesh, Shard(0))
        first, rows = _own_rows(table, self._mesh)

        def forward(ids: Tensor) -> Tensor:
            own = (ids - first).clamp(0, rows - 1)
            found = F.embedding(own, local_weight(table.weight))
            return self._summed(found * (own == ids - first).unsqueeze(-1), sequence_dim)

        table.forward = forward

    def positions(self, table: nn.Module) -> None:
        self.tokens(table, sequence_dim=0)

    def whole(self, layer: nn.Module) -> None:
        if not self._generates:
            self._place(layer, Replicate(), Replicate())
            compute_locally(layer)

    def gathers(self, part: nn.Module) -> None:
        inner = part.forward
        if not self._generates:
            part.forward = lambda x, *rest: inner(
                Gather.apply(_as_computed(x), self.group, 1), *rest
            )

    def columns(self, layer: nn.Module) -> None:
        self._place(layer, Shard(0), Shard(0))
        compute_locally(layer)

    def rows(self, layer: Any) -> None:
        self._place(layer, Shard(1), Replicate())
        own, plain = layer.forward, type(layer).forward

        def forward(x: Tensor, **known: Tensor) -> Tensor:
            if getattr(layer, "takes_shards", False):
                y = self._summed(own(x, with_bias=False, **known), 1)
            else:
                y = self._summed(plain(LocalView(layer, with_bias=False), x), 1)
            return y if layer.bias is None else y + local_weight(layer.bias).to(y.dtype)

        layer.forward = forward

    def head(self, layer: nn.Module) -> None:
        self.columns(layer)
        self.gathers(layer)
        inner = layer.forward
        if self._generates:
            layer.forward = lambda x: self.group.all_gather(inner(x), 2)

    def _place(self, layer: nn.Module, weight: Any, bias: Any) -> None:
        distribute(layer, "weight", self._mesh, weight)
        distribute(layer, "bias", self._mesh, bias)

    def _summed(self, x: Tensor, dim: int) -> Tensor:
        return self.group.all_reduce(x) if self._generates else ScatterSum.apply(x, self.group, dim)


def _own_rows(table: nn.Embedding, mesh: DeviceMesh) -> tuple[int, int]:
    """This rank's first row, and how many it has. A table of positions may not divide evenly."""
    first = mesh.get_local_rank() * -(-table.num_embeddings // mesh.size())
    return first, own_part(table.weight).shape[0]


def _as_computed(x: Tensor) -> Tensor:
    """Autocast's cast, before the all-gather and once for all the layers that follow."""
    on = x.device.type
    return x.to(torch.get_autocast_dtype(on)) if torch.is_autocast_enabled(on) else x


class _CrossEntropy(torch.autograd.Function):
    """Each token's loss in float32, from this rank's columns of its logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, group: Group) -> Tensor:
        columns = logits.shape[1]
        at = targets[:, None] - group.rank * columns
        own = at.clamp(0, columns - 1)
        # The log of the sum of exponentials, in one kernel where logsumexp takes several.
        part = logits[:, :1] - logits.log_softmax(1, dtype=torch.float32)[:, :1]
        picked = logits.gather(1, own).float() * (own == at)
        parts, picks = group.all_gather(torch.stack([part, picked])[None], 0).unbind(1)
        total = parts.logsumexp(0)
        context.save_for_backward(logits, (part - total).exp(), own, own == at)
        return (total - picks.sum(0))[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, share, own, is_here = context.saved_tensors
        weight = gradient[:, None]
        slopes = logits.softmax(1, dtype=torch.float32).mul_(share * weight)
        return slopes.scatter_add_(1, own, -weight * is_here).to(logits.dtype), None, None


def look_up_own_rows(module: nn.Module, mesh: DeviceMesh) -> None:
    """For an emulated rank, which gets no rows of a split table from the others.

    Zeros in their place would stay zeros, where each norm multiplies the gradient until it is NaN.
    """
    for table in (own for own in module.modules() if isinstance(own, nn.Embedding)):
        if getattr(table.weight, "placements", None) == (Shard(0),):
            table.register_forward_pre_hook(partial(_among, *_own_rows(table, mesh)), prepend=True)


def _among(first: int, rows: int, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (first + args[0] % rows,)


@torch.no_grad()
def sum_gradients(weights: Sequence[Any], group: Group) -> None:
    """Of the weights that `split_tensors` names, in one all-reduce, after FSDP has reduced them."""
    parts = [own_part(own.grad) for own in weights if own.grad is not None]
    if sum(part.numel() for part in parts):
        total = group.all_reduce(torch.cat([part.flatten() for part in parts]))
        for part, values in zip(parts, total.split([own.numel() for own in parts]), strict=True):
            part.copy_(values.view_as(part))


def regrouped(initialise: Initialise, splits: Splits, ranks: int) -> Initialise:
    """Orders the rows of a fused weight so that each rank gets its heads of every part."""

    def fill(name: str, tensor: Tensor) -> None:
        initialise(name, tensor)
        if parts := splits.fused.get(name.split(".")[-2]):
            by_rank = tensor.unflatten(0, (parts, ranks, -1)).transpose(0, 1)
            tensor.copy_(by_rank.flatten(0, 2).clone())

    return fill
