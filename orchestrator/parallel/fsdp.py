"""FSDP: chooses the units of a model and shards them."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard

from .. import torch_internals
from ..workloads.base import Model
from ..workloads.models.blocks import is_callable_unit
from .mesh import Meshes
from .strategies import Fsdp, Sharded


def shard(model: Model, meshes: Meshes, options: Fsdp) -> None:
    """Shards each unit on its own, and the rest of the module, or of each stage, together."""
    assert meshes.data is not None
    roots, units = model.structure.stages or (model.module,), choose_units(model, options)
    casts = MixedPrecisionPolicy(
        param_dtype=options.param_dtype and getattr(torch, options.param_dtype),
        reduce_dtype=options.reduce_dtype and getattr(torch, options.reduce_dtype),
    )
    offload = CPUOffloadPolicy() if options.cpu_offload else OffloadPolicy()
    wrap: Any = partial(fully_shard, mp_policy=casts, offload_policy=offload)
    mixtures: Any = model.structure.mixtures if meshes.expert_data else ()
    for layers in (mixture.expert_layers() for mixture in mixtures):
        assert meshes.expert_data is not None
        wrap(
            layers,
            mesh=meshes.expert_data,
            reshard_after_forward=options.reshards,
            shard_placement_fn=partial(_expert_placement, meshes.expert_data),
        )
        # An expert has seen the tokens of all ranks that send to it, and not only of this mesh.
        layers[0].set_gradient_divide_factor(meshes.data.size())
        # Where nothing is scattered, torch divides already, and would then do so twice.
        layers[0].set_force_sum_reduction_for_comms(meshes.expert_data.size(-1) > 1)
        for layer in layers:
            torch_internals.hide_hooks_from_checkpoints(layer)
    for unit in (*units, *roots):
        # Backward needs the root's weights first, so freeing them only pays if it is all there is.
        reshard = options.reshards and (unit not in roots or not units)
        wrap(unit, mesh=meshes.data, reshard_after_forward=reshard)
    for root in roots if mixtures else ():
        _prefetch([unit for unit in root.modules() if unit in units])


def _expert_placement(mesh: Any, weight: Any) -> Shard:
    """With fewer experts than ranks, most shards would be padding."""
    ranks, (experts, rows, _) = mesh.size(-1), weight.to_local().shape
    return Shard(1 if experts % ranks and rows % ranks == 0 else 0)


def _prefetch(blocks: Sequence[Any]) -> None:
    """FSDP relies on a host that runs ahead, and this one waits for each all-to-all's sizes."""
    units = [
        [own for own in block.modules() if isinstance(own, FSDPModule)][:2] for block in blocks
    ]
    for number, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(
            [*units[number][1:], *chain(*units[number + 1 :][:1])]
        )
        block.set_modules_to_backward_prefetch([*units[number][1:], *chain(*units[:number][-1:])])


def choose_units(model: Model, options: Sharded) -> list[nn.Module]:
    """The units of sharding below the root, inner ones first."""
    roots, blocks = model.structure.stages or (model.module,), model.structure.blocks
    found = (unit for root in roots for unit in _candidates(root, blocks, options))
    units = list(dict.fromkeys(found))
    tied = _tied_across(nn.ModuleList(roots), units)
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
    return units


def _tied_across(module: nn.Module, units: Sequence[nn.Module]) -> set[nn.Module]:
    """Units with a weight that is also used outside them. They are left to an enclosing unit."""

    def uses(node: nn.Module) -> Counter[int]:
        # Each place counts once, also in a block that is applied several times.
        return Counter(id(p) for owner in node.modules() for p in owner.parameters(recurse=False))

    everywhere = uses(module)
    return {unit for unit in units if any(n != everywhere[key] for key, n in uses(unit).items())}
