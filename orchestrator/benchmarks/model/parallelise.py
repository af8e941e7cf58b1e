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

from ...executors.base import Hooks
from ...executors.registry import hooks_of
from ...parallel import context_parallel, fp8, precision, tensor_parallel
from ...parallel.activation_checkpoint import apply_checkpointing
from ...parallel.materialise import materialise
from ...parallel.mesh import Meshes, World
from ...parallel.pipeline_parallel import Pipeline, keep_stage
from ...parallel.strategies import layout_of, strategy_of
from ...results.case import Case
from ...results.warnings import Notice
from ...workloads.base import Batch, DecodeRequest, Decoding, Model, WorkloadError
from .build import as_loss

Timing = Callable[[], AbstractContextManager[Any]]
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
    # Around forward and backward together.
    scope: Callable[[], AbstractContextManager[Any]]
    after_backward: Callable[[], None]
    pipeline: Pipeline | None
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
    strategy, hooks = strategy_of(case), hooks_of(case)
    meshes = strategy.meshes(world)

    def give_values(where: str) -> None:
        storage = torch.device("cpu") if where == "host" else world.device
        if model.initialise is not None:
            with materialising():
                materialise(model.module, model.initialise, world.device, storage)

    if hooks.rewrite is not None:
        hooks.rewrite(model)
    stats = fp8.convert(model.module, case.fp8_recipe) if case.fp8_recipe else {}
    model, own_share, tied = divide(model, case, meshes, world)
    blocks, warnings = model.structure.blocks, list[Notice]()
    if (kind := case.checkpointing or "none") != "none":
        apply_checkpointing(model.module, _required(blocks, f"checkpointing={kind}"), kind)
    if hooks.block is not None:
        for block in _required(blocks, "executor.scope=block"):
            hooks.block(block)
    if hooks.distribute is not None:
        module = wrapper = hooks.distribute(model, world)
    else:
        warnings += [] if "part" in case.workload_args else strategy.warnings(model)
        wrapper = strategy.shard_model(model, world, give_values)
        # Inside DDP, whose own forward would break the graph. Dynamo still splits at the buckets.
        module = _execute(wrapper, hooks, staged=meshes.pipeline is not None)
        if (outer := strategy.wrap_model(module)) is not None:
            module = wrapper = outer
    sum_gradients = partial(tensor_parallel.sum_partial_gradients, module)
    return Parallel(
        module=module,
        plain=model.module,
        batches=list(model.batches),
        own_share=own_share,
        wrapper=wrapper,
        hooks=hooks,
        warnings=tuple(warnings),
        stats=stats,
        to_loss=model.onward or as_loss,
        scope=loss_parallel if meshes.tensor else nullcontext,
        after_backward=sum_gradients if meshes.tensor and not meshes.data else lambda: None,
        blocks=blocks,
        decoding=model.decoding,
        pipeline=make_pipeline(model, case, meshes, tied) if meshes.pipeline else None,
    )


def _execute(module: nn.Module, hooks: Hooks, staged: bool) -> nn.Module:
    if hooks.model is None:
        return module
    if not staged:
        return hooks.model(module)
    # torch's stage must see the module's own class, to find FSDP in it.
    module.forward = hooks.model(module.forward)
    return module


def _required(blocks: tuple[nn.Module, ...], setting: str) -> tuple[nn.Module, ...]:
    if not blocks:
        raise WorkloadError(f"{setting} works block by block, and {NO_BLOCKS}")
    return blocks


def divide(
    model: Model, case: Case, meshes: Meshes, world: World
) -> tuple[Model, Callable[[Batch], Batch], str | None]:
    """This rank's stage and heads, its share of a batch, and a weight shared between stages."""
    if not (meshes.pipeline or meshes.tensor or meshes.context):
        return model, lambda batch: batch, None
    module: Any = model.module
    layout = layout_of(case)
    splits, initialise, tied = model.structure.splits, model.initialise, None
    assert splits is not None and initialise is not None and model.seq_len is not None
    if meshes.pipeline:
        uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        names = keep_stage(module, splits, layout.stage(world.rank), layout.pipeline)
        tied = next((name for name, p in module.named_parameters() if uses[id(p)] > 1), None)
        by_first_name = initialise

        def initialise(name: str, tensor: Tensor) -> None:
            by_first_name(names[name], tensor)

    blocks = tuple(block for block in module.blocks if block in model.structure.blocks)
    rank = layout.context_rank(world.rank)
    positions = context_parallel.own_positions(model.seq_len, rank, layout.context, world.device)
    module.place = lambda _: positions
    if meshes.tensor:
        tensor_parallel.split_tensors(module, splits, meshes.tensor, case.phase == "generate")
        initialise = tensor_parallel.regrouped(initialise, splits, layout.tensor)
        forward = module.forward
        module.forward = lambda *args, **kwargs: tensor_parallel.local(forward(*args, **kwargs))
    if meshes.context:
        context_parallel.attend_across([block.attention for block in blocks], meshes.context)
    own_share = partial(context_parallel.own_share, positions=positions)
    batches = tuple(map(own_share, model.batches))
    structure = replace(model.structure, blocks=blocks)
    return (
        replace(model, batches=batches, structure=structure, initialise=initialise),
        own_share,
        tied,
    )


def make_pipeline(model: Model, case: Case, meshes: Meshes, tied: str | None) -> Pipeline:
    assert meshes.pipeline is not None
    batch_size, length = model.batches[0].args[0].shape
    cast = strategy_of(case).gathered_dtype if meshes.data else None
    between = torch.empty(
        (batch_size, length // layout_of(case).tensor, case.workload_args["width"]),
        dtype=getattr(torch, cast) if cast else precision.weights_dtype(case),
        device="meta",
        requires_grad=True,
    )
    forward = model.module.forward

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with precision.autocast(case):
            return forward(*args, **kwargs)

    model.module.forward = under_autocast
    weight = None if tied is None else model.module.get_parameter(tied)
    schedule = case.strategy_args["schedule"]
    return Pipeline(model.module, meshes.pipeline, schedule, model.batches, between, weight)
