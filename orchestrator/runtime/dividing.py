"""Cuts a transformer down to this rank's stage, heads and positions."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..records.case import Case
from ..records.layout import Layout
from ..workloads.base import Model
from . import contexts, numerics, pipelines, tensors
from .meshes import Meshes
from .world import World


def divide(model: Model, layout: Layout, meshes: Meshes, world: World) -> tuple[Model, str | None]:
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


def make_pipeline(model: Model, case: Case, meshes: Meshes, tied: str | None) -> pipelines.Pipeline:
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
