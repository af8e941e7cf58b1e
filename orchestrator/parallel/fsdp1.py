"""The older FullyShardedDataParallel wrapper."""

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
)
from torch.distributed.fsdp.wrap import CustomPolicy

from ..workloads.base import Model
from .fsdp import choose_units
from .layout import Layout
from .mesh import World
from .strategies import Fsdp1

SHARDING = {
    "full": ShardingStrategy.FULL_SHARD,
    "grad_op": ShardingStrategy.SHARD_GRAD_OP,
    "none": ShardingStrategy.NO_SHARD,
    "hybrid": ShardingStrategy.HYBRID_SHARD,
}


def wrap(model: Model, world: World, options: Fsdp1) -> FullyShardedDataParallel:
    """Weights get their values unit by unit, just before each is sharded."""
    names = {parameter: name for name, parameter in model.module.named_parameters()}
    made: dict[nn.Parameter, nn.Parameter] = {}

    @torch.no_grad()
    def materialise(owner: nn.Module) -> None:
        assert model.initialise is not None
        for attribute, meta in list(owner.named_parameters(recurse=False)):
            if meta.is_meta and meta not in made:
                storage = torch.empty_like(meta, device=world.device)
                made[meta] = nn.Parameter(storage, meta.requires_grad)
                model.initialise(names[meta], made[meta])
            setattr(owner, attribute, made.get(meta, meta))

    mesh = None
    if options.sharding == "hybrid":
        layout = Layout(replicate=options.replicas, shard=world.size // options.replicas)
        mesh = world.meshes(layout).data
    casts = MixedPrecision(
        param_dtype=options.param_dtype and getattr(torch, options.param_dtype),
        reduce_dtype=options.reduce_dtype and getattr(torch, options.reduce_dtype),
    )
    wrapped = FullyShardedDataParallel(
        model.module,
        sharding_strategy=SHARDING[options.sharding],
        auto_wrap_policy=CustomPolicy(set(choose_units(model, options)).__contains__),
        cpu_offload=CPUOffload(offload_params=options.cpu_offload),
        mixed_precision=casts,
        param_init_fn=materialise if model.initialise is not None else None,
        device_id=world.device,
        device_mesh=mesh,
        use_orig_params=True,
    )
    made.clear()
    return wrapped
