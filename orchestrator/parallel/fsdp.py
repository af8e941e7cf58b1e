"""FSDP: chooses the units of a model and shards them."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from ..workloads.base import Model
from ..workloads.models.blocks import is_callable_unit
from .strategies import Fsdp, Sharded


def shard(model: Model, mesh: DeviceMesh, options: Fsdp) -> None:
    """Shards each unit on its own, and the rest of the module together."""
    module, units = model.module, choose_units(model, options)
    casts = MixedPrecisionPolicy(
        param_dtype=options.param_dtype and getattr(torch, options.param_dtype),
        reduce_dtype=options.reduce_dtype and getattr(torch, options.reduce_dtype),
    )
    offload = CPUOffloadPolicy() if options.cpu_offload else OffloadPolicy()
    for unit in (*units, module):
        # Backward needs the root's weights first, so freeing them only pays if it is all there is.
        reshard = options.reshard_after_forward and (unit is not module or not units)
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=casts, offload_policy=offload
        )


def choose_units(model: Model, options: Sharded) -> list[nn.Module]:
    """The units of sharding below the root, inner ones first."""
    units = _candidates(model.module, model.structure.blocks, options)
    tied = _tied_across(model.module, units)
    return [unit for unit in units if unit not in tied]


def _candidates(
    module: nn.Module, blocks: Sequence[nn.Module], options: Sharded
) -> list[nn.Module]:
    if options.wrap == "block":
        return list(blocks)
    units: list[nn.Module] = []

    def unclaimed(node: nn.Module) -> int:
        # MultiheadAttention reads its out_proj's weights without calling it, so no hook would run.
        leaf = isinstance(node, nn.MultiheadAttention)
        size = sum(parameter.numel() for parameter in node.parameters(recurse=leaf))
        size += 0 if leaf else sum(unclaimed(child) for child in node.children())
        if node is module or size < options.min_params or not is_callable_unit(node):
            return size
        units.append(node)
        return 0

    if options.wrap == "size":
        unclaimed(module)
    return list(dict.fromkeys(units))


def _tied_across(module: nn.Module, units: Sequence[nn.Module]) -> set[nn.Module]:
    """Units with a weight that is also used outside them. They are left to an enclosing unit."""

    def uses(node: nn.Module) -> Counter[int]:
        # Each place counts once, also in a block that is applied several times.
        return Counter(id(p) for owner in node.modules() for p in owner.parameters(recurse=False))

    everywhere = uses(module)
    return {unit for unit in units if any(n != everywhere[key] for key, n in uses(unit).items())}
