"""Applies checkpointing, an executor and a strategy to a plain module, in one visible order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ..plan.schema import Ddp, Fsdp
from ..records.case import Case
from ..workloads.base import Model, WorkloadError
from .checkpointing import apply_checkpointing
from .executors import Executor, make_executor
from .loss import as_loss
from .materialise import materialise
from .sharding import shard
from .world import World

NO_BLOCKS = "the model has no blocks. Name their class with model.blocks=ClassName"


@dataclass(frozen=True)
class Parallel:
    """A model ready to run. `sharded` is the root that FSDP manages, if it does."""

    module: nn.Module
    sharded: FSDPModule | None
    executor: Executor
    warnings: tuple[str, ...]
    to_loss: Callable[[Any], torch.Tensor | None] = as_loss

    @contextmanager
    def gradient_sync(self, enabled: bool) -> Iterator[None]:
        """Whether a forward and backward inside the block reduce their gradients."""
        if self.sharded is not None:
            self.sharded.set_requires_gradient_sync(enabled)
        if isinstance(self.module, DistributedDataParallel) and not enabled:
            with self.module.no_sync():
                yield
        else:
            yield

    def reshard(self) -> None:
        """Frees gathered weights, as the backward that does not follow would have done."""
        for unit in self.module.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()


def parallelise(
    model: Model,
    case: Case,
    world: World,
    materialising: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Parallel:
    """`materialising` surrounds the part that is construction, so that it can be timed as such."""
    module, blocks, executor = model.module, model.structure.blocks, make_executor(case)
    warnings, storage = [], world.device

    if executor.rewrite is not None:
        executor.rewrite(model)
    if (kind := case.checkpointing or "none") != "none":
        apply_checkpointing(module, _required(blocks, f"checkpointing={kind}"), kind)
    if executor.block is not None:
        for block in _required(blocks, "executor.scope=block"):
            executor.block(block)
    if case.strategy == Fsdp.name:
        options = Fsdp(**case.strategy_args)
        lone = not shard(module, blocks, world.mesh, options)
        if lone and options.wrap != "whole" and "part" not in case.workload_args:
            warnings.append(
                f"strategy.wrap={options.wrap} found nothing to shard on its own, so FSDP gathered "
                "the whole model at once. See model.blocks and strategy.min_params."
            )
        storage = torch.device("cpu") if options.cpu_offload else storage
    if model.initialise is not None:
        with materialising():
            materialise(module, model.initialise, world.device, storage)
    sharded = module if isinstance(module, FSDPModule) else None
    # Inside DDP, whose own forward would break the graph. Dynamo still splits it at the buckets.
    if executor.model is not None:
        module = executor.model(module)
    if case.strategy == Ddp.name:
        module = _replicate(module, Ddp(**case.strategy_args))
    return Parallel(module, sharded, executor, tuple(warnings), model.onward or as_loss)


def _required(blocks: tuple[nn.Module, ...], setting: str) -> tuple[nn.Module, ...]:
    if not blocks:
        raise WorkloadError(f"{setting} works block by block, and {NO_BLOCKS}")
    return blocks


def _replicate(module: nn.Module, options: Ddp) -> DistributedDataParallel:
    return DistributedDataParallel(
        module,
        bucket_cap_mb=options.bucket_cap_mb,  # type: ignore[arg-type]
        static_graph=options.static_graph,
        gradient_as_bucket_view=options.gradient_as_bucket_view,
        find_unused_parameters=options.find_unused_parameters,
    )
