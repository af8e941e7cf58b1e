"""Applies checkpointing, an executor and a strategy to a plain module, in one visible order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ...executors.base import Hooks
from ...executors.registry import hooks_of
from ...parallel import fp8, tensor_parallel
from ...parallel.activation_checkpoint import apply_checkpointing
from ...parallel.collectives import Group
from ...parallel.dtensors import clip_gradients, gradient_norm
from ...parallel.expert_parallel import ExpertLoad
from ...parallel.materialise import materialise
from ...parallel.mesh import Meshes, World
from ...parallel.pipeline_parallel import Pipeline
from ...parallel.strategies import strategy_of
from ...results.case import Case
from ...results.warnings import Notice
from ...workloads.base import Batch, DecodeRequest, Decoding, Model, WorkloadError
from .build import as_loss
from .divide import divide, make_pipeline

Timing = Callable[[], AbstractContextManager[Any]]
# As in torch's clip_grad_norm_.
CLIP_EPS = 1e-6
NO_BLOCKS = "the model has no blocks. Name their class with model.blocks=ClassName"


@dataclass(frozen=True)
class Parallel:
    """A model ready to run. `wrapper` is what reduces its gradients, if anything does."""

    module: nn.Module
    # Inside all wrappers, where parameters have their own names.
    plain: nn.Module
    # Those of the present step, and what gives this rank's share of a later one.
    batches: list[Batch]
    own_share: Callable[[Batch], Batch]
    wrapper: nn.Module
    hooks: Hooks
    warnings: tuple[Notice, ...]
    stats: dict[str, int]
    to_loss: Callable[[Any], Tensor | None]
    after_backward: Callable[[], None]
    after_update: Callable[[], None]
    meshes: Meshes
    pipeline: Pipeline | None
    stage_blocks: list[int] | None
    stage_extra_blocks: float | None
    expert_load: ExpertLoad
    blocks: tuple[nn.Module, ...]
    decoding: Callable[[DecodeRequest], Decoding] | None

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

    def clip(self, parameters: Sequence[Tensor], limit: float, optimizer: Any) -> None:
        """An executor's optimizer may scale the gradients as it reads them."""
        elsewhere = self.pipeline and self.pipeline.counted_elsewhere
        if isinstance(self.wrapper, FullyShardedDataParallel):
            self.wrapper.clip_grad_norm_(limit)
        elif self.hooks.optimizer is not None and hasattr(optimizer, "scale_gradients"):
            norm = gradient_norm(parameters, self.meshes.pipeline, elsewhere)
            optimizer.scale_gradients((limit / (norm + CLIP_EPS)).clamp(max=1))
        else:
            clip_gradients(parameters, limit, self.meshes.pipeline, elsewhere)


def parallelise(
    model: Model, case: Case, world: World, materialising: Timing = nullcontext
) -> Parallel:
    """`materialising` surrounds the part that is construction, so that it can be timed as such."""
    strategy, hooks = strategy_of(case), hooks_of(case)
    meshes = strategy.meshes(world)

    def give_values(where: str) -> None:
        storage = torch.device("cpu") if where == "host" else world.device
        if model.initialise is not None:
            with materialising():
                materialise(model.module, model.initialise, world.device, storage)

    if hooks.rewrite is not None:
        hooks.rewrite(model)
    recipe, gathers_fp8 = case.fp8_recipe, bool(case.fp8_all_gather)
    stats = fp8.convert(model.module, recipe, gathers_fp8) if recipe else {}
    all_blocks, part = model.structure.blocks, divide(model, case, meshes, world)
    model, blocks, warnings = part.model, part.model.structure.blocks, list(part.warnings)
    if (kind := case.checkpointing or "none") != "none":
        every = case.checkpoint_every or 1
        chosen = _required(all_blocks, f"checkpointing={kind}")[every - 1 :: every]
        if not chosen:
            raise WorkloadError(f"checkpoint_every={every} is beyond the {len(all_blocks)} blocks")
        apply_checkpointing(model.module, chosen, kind)
    if hooks.block is not None:
        for block in _required(all_blocks, "executor.scope=block"):
            hooks.block(block)
    if hooks.distribute is not None:
        module = wrapper = hooks.distribute(model, world)
    else:
        warnings += [] if "part" in case.workload_args else strategy.warnings(model)
        wrapper = strategy.shard_model(model, world, give_values)
        if stages := model.structure.stages:
            module = wrapper = _execute_stages(stages, hooks)
        else:
            # Inside DDP, whose own forward would break the graph. Dynamo still splits at buckets.
            module = wrapper if hooks.model is None else hooks.model(wrapper)
        if (outer := strategy.wrap_model(module)) is not None:
            module = wrapper = outer
    after_backward = _nothing
    if meshes.tensor:
        summed = [model.module.get_parameter(name) for name in part.summed]
        after_backward = partial(tensor_parallel.sum_gradients, summed, Group.of(meshes.tensor))
    after_update = partial(fp8.scale_weights, model.module) if gathers_fp8 else _nothing
    after_update()
    return Parallel(
        module=module,
        plain=model.module,
        batches=list(model.batches),
        own_share=part.own_share,
        wrapper=wrapper,
        hooks=hooks,
        warnings=tuple(warnings),
        stats=stats,
        to_loss=model.onward or as_loss,
        after_backward=after_backward,
        after_update=after_update,
        meshes=meshes,
        stage_blocks=part.stage_blocks,
        stage_extra_blocks=part.stage_extra_blocks,
        expert_load=ExpertLoad(model.structure.mixtures, meshes.expert, world.device),
        blocks=blocks,
        decoding=model.decoding,
        pipeline=make_pipeline(part, case, meshes) if meshes.pipeline else None,
    )


def _nothing() -> None:
    return None


def _execute_stages(stages: Sequence[nn.Module], hooks: Hooks) -> nn.Module:
    """torch's stage must see the module's own class, to find FSDP in it."""
    if hooks.model is not None:
        for stage in stages:
            stage.forward = hooks.model(stage.forward)
    return nn.ModuleList(stages)


def _required(blocks: tuple[nn.Module, ...], setting: str) -> tuple[nn.Module, ...]:
    if not blocks:
        raise WorkloadError(f"{setting} works block by block, and {NO_BLOCKS}")
    return blocks
