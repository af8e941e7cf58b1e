"""Applies checkpointing, an executor and a strategy to a plain module, in one visible order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from ..plan.groups import GROUPS
from ..plan.schema import Ddp, Fsdp, Fsdp1, Mesh
from ..records.case import Case
from ..records.layout import Layout
from ..workloads.base import Batch, Model, WorkloadError
from . import fp8, fsdp1, pipelines, tensors
from .checkpointing import apply_checkpointing
from .dividing import divide, make_pipeline
from .executors.base import Executor
from .executors.choose import make_executor
from .loss import as_loss
from .materialise import materialise
from .meshes import Meshes
from .sharding import choose_units, shard
from .world import World

Timing = Callable[[], AbstractContextManager[Any]]
NO_BLOCKS = "the model has no blocks. Name their class with model.blocks=ClassName"


@dataclass(frozen=True)
class Parallel:
    """A model ready to run. `wrapper` is what reduces its gradients, if anything does."""

    module: nn.Module
    # Inside all wrappers, where parameters have their own names.
    plain: nn.Module
    batches: tuple[Batch, ...]
    wrapper: nn.Module
    executor: Executor
    warnings: tuple[str, ...]
    stats: dict[str, int]
    to_loss: Callable[[Any], Tensor | None]
    # Around forward and backward together.
    scope: Callable[[], AbstractContextManager[Any]]
    after_backward: Callable[[], None]
    pipeline: pipelines.Pipeline | None

    @contextmanager
    def gradient_sync(self, enabled: bool) -> Iterator[None]:
        """Whether a forward and backward inside the block reduce their gradients."""
        if isinstance(self.wrapper, FSDPModule):
            self.wrapper.set_requires_gradient_sync(enabled)
        wraps = isinstance(self.wrapper, DistributedDataParallel | FullyShardedDataParallel)
        with self.wrapper.no_sync() if wraps and not enabled else nullcontext():  # type: ignore[operator]
            yield

    def reshard(self) -> None:
        """Frees gathered weights, as the backward that does not follow would have done."""
        for unit in self.module.modules():
            if isinstance(unit, FSDPModule):
                unit.reshard()

    def clip(self, parameters: Sequence[Tensor], limit: float) -> None:
        if self.pipeline is not None:
            self.pipeline.clip(parameters, limit)
        elif isinstance(self.wrapper, FullyShardedDataParallel):
            self.wrapper.clip_grad_norm_(limit)
        else:
            torch.nn.utils.clip_grad_norm_(parameters, limit)


def parallelise(
    model: Model, case: Case, world: World, materialising: Timing = nullcontext
) -> Parallel:
    """`materialising` surrounds the part that is construction, so that it can be timed as such."""
    options = GROUPS["strategy"].kinds[case.strategy](**case.strategy_args)
    layout, executor = Layout.of(case), make_executor(case)
    meshes = world.meshes(layout) if isinstance(options, Mesh) else Meshes(None, None, None, None)
    if type(options) is Fsdp:
        meshes = replace(meshes, data=world.mesh)

    if executor.rewrite is not None:
        executor.rewrite(model)
    stats = fp8.convert(model.module, case.fp8_recipe) if case.fp8_recipe else {}
    model, tied = divide(model, layout, meshes, world)
    blocks, warnings = model.structure.blocks, list[str]()
    if (kind := case.checkpointing or "none") != "none":
        apply_checkpointing(model.module, _required(blocks, f"checkpointing={kind}"), kind)
    if executor.block is not None:
        for block in _required(blocks, "executor.scope=block"):
            executor.block(block)
    if executor.distribute is not None:
        module = wrapper = executor.distribute(model, world)
    else:
        wrapper, units = _shard(model, options, meshes.data, world, materialising)
        if units == [] and options.wrap != "whole" and "part" not in case.workload_args:
            warnings.append(_nothing_to_shard(options.wrap))
        # Inside DDP, whose own forward would break the graph. Dynamo still splits at the buckets.
        module = _execute(wrapper, executor, staged=meshes.pipeline is not None)
        if isinstance(options, Ddp):
            module = wrapper = _replicate(module, options)
    return Parallel(
        module=module,
        plain=model.module,
        batches=model.batches,
        wrapper=wrapper,
        executor=executor,
        warnings=tuple(warnings),
        stats=stats,
        to_loss=model.onward or as_loss,
        scope=loss_parallel if meshes.tensor else nullcontext,
        after_backward=partial(tensors.sum_partial_gradients, module)
        if meshes.tensor and not meshes.data
        else lambda: None,
        pipeline=make_pipeline(model, case, meshes, tied) if meshes.pipeline else None,
    )


def _shard(
    model: Model, options: Any, mesh: DeviceMesh | None, world: World, materialising: Timing
) -> tuple[nn.Module, list[nn.Module] | None]:
    """The module with values in this rank's weights, and its units if it is sharded."""
    module, blocks, storage, units = model.module, model.structure.blocks, world.device, None
    if isinstance(options, Fsdp1):
        units = choose_units(module, blocks, options)
        return fsdp1.wrap(model, units, options, world), units
    if mesh is not None:
        units = choose_units(module, blocks, options)
        shard(module, units, mesh, options)
        storage = torch.device("cpu") if options.cpu_offload else storage
    if model.initialise is not None:
        with materialising():
            materialise(module, model.initialise, world.device, storage)
    return module, units


def _execute(module: nn.Module, executor: Executor, staged: bool) -> nn.Module:
    if executor.model is None:
        return module
    if not staged:
        return executor.model(module)
    # torch's stage must see the module's own class, to find FSDP in it.
    module.forward = executor.model(module.forward)
    return module


def _nothing_to_shard(wrap: str) -> str:
    return (
        f"strategy.wrap={wrap} found nothing to shard on its own, so FSDP gathered the whole model "
        "at once. See model.blocks and strategy.min_params."
    )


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
