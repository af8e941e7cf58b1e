"""Applies checkpointing, an executor and a strategy to a plain module, in one visible order."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from ..plan.groups import GROUPS
from ..plan.schema import Ddp, Fsdp, Fsdp1, Mesh
from ..records.case import Case
from ..records.layout import Layout
from ..workloads.base import Batch, Model, WorkloadError
from . import contexts, fsdp1, numerics, pipelines, tensors
from .checkpointing import apply_checkpointing
from .executors import Executor, make_executor
from .loss import as_loss
from .materialise import materialise
from .meshes import Meshes
from .sharding import choose_units, shard
from .world import World

NO_BLOCKS = "the model has no blocks. Name their class with model.blocks=ClassName"


@dataclass(frozen=True)
class Parallel:
    """A model ready to run. `wrapper` is what reduces its gradients, if anything does."""

    module: nn.Module
    batches: tuple[Batch, ...]
    wrapper: nn.Module
    executor: Executor
    warnings: tuple[str, ...]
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
    model: Model,
    case: Case,
    world: World,
    materialising: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Parallel:
    """`materialising` surrounds the part that is construction, so that it can be timed as such."""
    options = GROUPS["strategy"].kinds[case.strategy](**case.strategy_args)
    layout, executor, storage = Layout.of(case), make_executor(case), world.device
    meshes = world.meshes(layout) if isinstance(options, Mesh) else Meshes(None, None, None, None)

    if executor.rewrite is not None:
        executor.rewrite(model)
    model, tied = _divide(model, layout, meshes, world)
    module, blocks = model.module, model.structure.blocks
    if (kind := case.checkpointing or "none") != "none":
        apply_checkpointing(module, _required(blocks, f"checkpointing={kind}"), kind)
    if executor.block is not None:
        for block in _required(blocks, "executor.scope=block"):
            executor.block(block)
    data = (
        meshes.data if isinstance(options, Mesh) else world.mesh if type(options) is Fsdp else None
    )
    units = choose_units(module, blocks, options) if data or isinstance(options, Fsdp1) else None
    if data is not None:
        shard(module, units or (), data, options)
        storage = torch.device("cpu") if options.cpu_offload else storage
    if isinstance(options, Fsdp1):
        module = fsdp1.wrap(model, units or (), options, world)
    elif model.initialise is not None:
        with materialising():
            materialise(module, model.initialise, world.device, storage)
    wrapper = module
    # Inside DDP, whose own forward would break the graph. Dynamo still splits it at the buckets.
    if executor.model is not None and meshes.pipeline is None:
        module = executor.model(module)
    elif executor.model is not None:
        # torch's stage must see the module's own class, to find FSDP in it.
        module.forward = executor.model(module.forward)
    if isinstance(options, Ddp):
        module = wrapper = _replicate(module, options)
    lone = units == [] and options.wrap != "whole" and "part" not in case.workload_args
    return Parallel(
        module=module,
        batches=model.batches,
        wrapper=wrapper,
        executor=executor,
        warnings=(_nothing_to_shard(options.wrap),) if lone else (),
        to_loss=model.onward or as_loss,
        scope=loss_parallel if meshes.tensor else nullcontext,
        after_backward=partial(tensors.sum_partial_gradients, module)
        if meshes.tensor and not meshes.data
        else lambda: None,
        pipeline=_pipeline(model, case, meshes, tied) if meshes.pipeline else None,
    )


def _divide(model: Model, layout: Layout, meshes: Meshes, world: World) -> tuple[Model, str | None]:
    """This rank's stage, heads and positions, and the name of a weight shared between stages."""
    if not (meshes.pipeline or meshes.tensor or meshes.context):
        return model, None
    module: Any = model.module
    splits, initialise, tied = model.structure.splits, model.initialise, None
    assert splits is not None and initialise is not None and model.seq_len is not None
    if meshes.pipeline:
        uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        names = pipelines.keep_stage(module, splits, layout.stage(world.rank), layout.pipeline)
        tied = next((name for name, p in module.named_parameters() if uses[id(p)] > 1), None)
        by_first_name = initialise

        def initialise(name: str, tensor: Tensor) -> None:
            by_first_name(names[name], tensor)

    blocks = tuple(block for block in module.blocks if block in model.structure.blocks)
    rank = layout.context_rank(world.rank)
    positions = contexts.own_positions(model.seq_len, rank, layout.context, world.device)
    module.place = lambda _: positions
    if meshes.tensor:
        tensors.split_tensors(module, splits, meshes.tensor)
        initialise = tensors.regrouped(initialise, splits, layout.tensor)
        forward = module.forward
        module.forward = lambda *args, **kwargs: tensors.local(forward(*args, **kwargs))
    if meshes.context:
        contexts.attend_across([block.attention for block in blocks], meshes.context)
    batches = tuple(contexts.own_share(batch, positions) for batch in model.batches)
    structure = replace(model.structure, blocks=blocks)
    return replace(model, batches=batches, structure=structure, initialise=initialise), tied


def _pipeline(model: Model, case: Case, meshes: Meshes, tied: str | None) -> pipelines.Pipeline:
    assert meshes.pipeline is not None
    rows, length = model.batches[0].args[0].shape
    cast = case.strategy_args["param_dtype"] if meshes.data else None
    between = torch.empty(
        (rows, length // Layout.of(case).tensor, case.workload_args["width"]),
        dtype=getattr(torch, cast) if cast else numerics.weights_dtype(case),
        device="meta",
        requires_grad=True,
    )
    forward = model.module.forward

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with numerics.autocast(case):
            return forward(*args, **kwargs)

    model.module.forward = under_autocast
    weight = None if tied is None else model.module.get_parameter(tied)
    schedule = case.strategy_args["schedule"]
    return pipelines.Pipeline(
        model.module, meshes.pipeline, schedule, model.batches, between, weight
    )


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
