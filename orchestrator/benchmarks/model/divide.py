"""This rank's part of a model: its stages, its heads, its experts and its positions."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals
from ...parallel import context_parallel, precision, stages, tensor_parallel, tensor_plan
from ...parallel.collectives import Group
from ...parallel.expert_parallel import split_experts
from ...parallel.mesh import Meshes, World
from ...parallel.pipeline_parallel import Pipeline, keep_stages
from ...parallel.strategies import Mesh, layout_of, strategy_of
from ...results.case import Case
from ...results.warnings import Notice, warning
from ...workloads.base import Batch, Model, StageCosts, WorkloadError

# Of the busiest rank's work.
WORTH_BALANCING = 0.05
# Beside moving bytes, multiplying takes a CPU about this many times as long as it takes a GPU.
CPU_MATMULS = 40


@dataclass(frozen=True)
class Divided:
    model: Model
    # This rank's share of a later batch.
    own_share: Callable[[Batch], Batch] = lambda batch: batch
    # By name: weights whose gradients tensor-parallel ranks add up, and one that two stages have.
    summed: list[str] = field(default_factory=list)
    tied: str | None = None
    # Of the stream between stages.
    width: int = 0
    # Of every stage, also those of other ranks.
    stage_blocks: list[int] | None = None
    # The estimated cost of this rank's embedding and head.
    stage_extra_blocks: float | None = None
    warnings: tuple[Notice, ...] = ()


def divide(model: Model, case: Case, meshes: Meshes, world: World) -> Divided:
    part, strategy = Divided(model), strategy_of(case)
    if not isinstance(strategy, Mesh):
        return part
    built_in = model.structure.splits is not None
    if built_in and (meshes.pipeline or meshes.tensor or meshes.context):
        part = _split_built_in(part, case, meshes, world)
    elif meshes.tensor:
        part = replace(part, summed=tensor_plan.apply_plan(model.module, meshes.tensor))
    if meshes.tensor and case.emulation:
        tensor_parallel.look_up_own_rows(model.module, meshes.tensor)
    if meshes.tensor and strategy.async_tensor:
        torch_internals.overlap_tensor_parallelism(Group.of(meshes.tensor).name)
    if meshes.expert:
        split_experts(model.structure.mixtures, meshes.expert)
    if meshes.pipeline:
        part = _cut(part if built_in else replace(part, own_share=_as_pair), case, strategy, world)
    batches = tuple(map(part.own_share, model.batches))
    return replace(part, model=replace(part.model, batches=batches))


def _split_built_in(part: Divided, case: Case, meshes: Meshes, world: World) -> Divided:
    model, layout, summed = part.model, layout_of(case), list[str]()
    module: Any = model.module
    splits, initialise = model.structure.splits, model.initialise
    assert splits is not None and initialise is not None and model.seq_len is not None
    rank = layout.context_rank(world.rank)
    positions = context_parallel.own_positions(model.seq_len, rank, layout.context, world.device)
    module.place = lambda _: positions
    if meshes.tensor:
        generates = case.phase == "generate"
        summed = tensor_parallel.split_tensors(module, splits, meshes.tensor, generates)
        initialise = tensor_parallel.regrouped(initialise, splits, layout.tensor)
    if meshes.context:
        context_parallel.attend_across([block.attention for block in module.blocks], meshes.context)
    own_share = partial(context_parallel.own_share, positions=positions)
    return Divided(replace(model, initialise=initialise), own_share, summed)


def _as_pair(batch: Batch) -> Batch:
    return Batch((batch.kwargs["input_ids"], batch.kwargs["labels"]))


def _cut(part: Divided, case: Case, strategy: Mesh, world: World) -> Divided:
    model, layout = part.model, layout_of(case)
    structure, module, by_first_name = model.structure, model.module, model.initialise
    assert structure.staging and by_first_name and model.rows and model.seq_len
    staging, blocks = structure.staging(), len(structure.blocks)
    count, tokens = layout.pipeline * strategy.stages_per_rank, model.rows * model.seq_len
    costs = staging.costs(tokens // layout.context * (CPU_MATMULS if case.device == "cpu" else 1))
    if blocks < count - 2:
        raise WorkloadError(f"{count} stages are too many for {blocks} layers")
    balanced = stages.by_cost(blocks, count, costs)
    counts = balanced if strategy.balance == "cost" else stages.by_blocks(blocks, count)
    ranges = stages.block_ranges(counts)
    numbers = range(layout.stage(world.rank), count, layout.pipeline)
    own = tuple(staging.cut(ranges[n], n == 0, n == count - 1) for n in numbers)
    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    names, kept = keep_stages(module, own), set(nn.ModuleList(own).modules())
    structure = replace(
        structure,
        blocks=tuple(block for block in structure.blocks if block in kept),
        mixtures=tuple(mixture for mixture in structure.mixtures if mixture in kept),
        stages=own,
    )

    def initialise(name: str, tensor: Tensor) -> None:
        by_first_name(names[name], tensor)

    return replace(
        part,
        model=replace(model, structure=structure, initialise=initialise),
        summed=[name for name in part.summed if name in names],
        tied=next((name for name, p in module.named_parameters() if uses[id(p)] > 1), None),
        width=staging.width,
        stage_blocks=counts,
        stage_extra_blocks=costs.entry * (0 in numbers) + costs.exit * (count - 1 in numbers),
        warnings=tuple(_imbalance(counts, balanced, costs, layout.pipeline)),
    )


def _imbalance(
    counts: list[int], balanced: list[int], costs: StageCosts, ranks: int
) -> Iterator[Notice]:
    now, best = (stages.busiest_rank(own, costs, ranks) for own in (counts, balanced))
    if (saved := 1 - best / now) > WORTH_BALANCING:
        text = (
            "The embedding and the head unbalance the stages. With strategy.balance=cost, the "
            f"busiest rank would have an estimated {saved:.0%} less work."
        )
        yield warning("unbalanced_stages", text, saved=saved)


def make_pipeline(part: Divided, case: Case, meshes: Meshes) -> Pipeline:
    assert meshes.pipeline is not None
    model = part.model
    batch_size, length = model.batches[0].args[0].shape
    cast = strategy_of(case).gathered_dtype if meshes.data else None
    # Only the built-in transformers split a sequence between their layers.
    length //= layout_of(case).tensor if model.structure.splits else 1
    between = torch.empty(
        (batch_size, length, part.width),
        dtype=getattr(torch, cast) if cast else precision.weights_dtype(case),
        device="meta",
        requires_grad=True,
    )

    def under_autocast(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with precision.autocast(case):
            return forward(*args, **kwargs)

    for stage in model.structure.stages:
        stage.forward = partial(under_autocast, stage.forward)
    weight = None if part.tied is None else model.module.get_parameter(part.tied)
    schedule = case.strategy_args["schedule"]
    return Pipeline(
        model.structure.stages, meshes.pipeline, schedule, model.batches, between, weight
    )
