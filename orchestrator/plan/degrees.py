"""Settles the degrees of a mesh, and refuses a layout that does not divide the world or model."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..errors import Unfit
from ..records.layout import DEGREES, Layout
from ..workloads.models.specs import DecoderSpec, TransformerSpec
from .schema import Config, Mesh

# Micro-batches for each stage, unless the user says how many. The bubble is then under a fifth.
MICRO_BATCHES_A_STAGE = 4


def known(mesh: Mesh) -> dict[str, int]:
    return {name: getattr(mesh, name) for name in DEGREES if getattr(mesh, name) != "auto"}


def usual_ranks(mesh: Mesh, available: int, cuda: bool) -> int:
    """Just enough for the degrees that are given. One on `auto` takes all that is there."""
    fixed = math.prod(known(mesh).values())
    if len(known(mesh)) == len(DEGREES):
        return fixed
    return available if cuda or available > 2 else 2 * fixed


def settled(mesh: Mesh, ranks: int) -> Mesh:
    given = known(mesh)
    open_ = [name for name in DEGREES if name not in given]
    if len(open_) > 1:
        raise Unfit(f"Only one degree can be auto, not {' and '.join(open_)}.")
    fixed = Layout(**given)
    if ranks % fixed.size or (not open_ and ranks != fixed.size):
        how = "is not a multiple of" if open_ else "is not"
        raise Unfit(f"world_size={ranks} {how} the {fixed.size} ranks of {fixed}.")
    return replace(mesh, **dict.fromkeys(open_, ranks // fixed.size))  # type: ignore[arg-type]


def layout_of(config: Config) -> Layout | None:
    """None while it depends on a `world_size` that is still `auto`."""
    strategy, ranks = config.strategy, config.world_size
    if isinstance(strategy, Mesh):
        if ranks == "auto":
            return Layout(**known(strategy)) if len(known(strategy)) == len(DEGREES) else None
        return Layout(**known(settled(strategy, ranks)))
    if strategy.name == "single":
        return Layout()
    return None if ranks == "auto" else Layout(shard=ranks)


def layout_so_far(config: Config) -> Layout:
    """As `layout_of`, with 1 for each degree that is not known yet."""
    given = known(config.strategy) if isinstance(config.strategy, Mesh) else {}
    return layout_of(config) or Layout(**given)


def faults(config: Config) -> Iterator[str]:
    mesh, model = config.strategy, config.model
    if not isinstance(mesh, Mesh):
        return
    layout = layout_so_far(config)
    alone = layout_of(config) is not None and layout.data * layout.context == 1
    for name in ("param_dtype", "reduce_dtype", "cpu_offload"):
        if getattr(mesh, name) and alone:
            yield f"strategy.{name} is FSDP's, and {layout} has no ranks to shard over."
    if mesh.cpu_offload and layout.pipeline > 1:
        yield "strategy.cpu_offload does not go with a pipeline."
    for name in ("tensor", "context", "pipeline"):
        whole = isinstance(model, TransformerSpec) and model.part == "whole"
        if getattr(layout, name) > 1 and not whole:
            yield (
                f"strategy.{name} needs to know a model's insides, so it takes the whole of a "
                "built-in transformer. Use ddp, fsdp or hsdp."
            )
    if not isinstance(model, TransformerSpec):
        return
    if layout.tensor > 1 and isinstance(model, DecoderSpec) and model.mlp == "moe":
        yield "strategy.tensor cannot split a mixture of experts. Use another degree."
    for name in ("heads", "kv_heads", "mlp_width", "vocab_size"):
        if (size := getattr(model, name, None)) and size % layout.tensor:
            yield f"strategy.tensor={layout.tensor} does not divide model.{name}={size}."
    # Each rank has two pieces of a row, and the norms split those again.
    pieces = layout.context * math.lcm(layout.tensor, 2 if layout.context > 1 else 1)
    if isinstance(config.seq_len, int) and config.seq_len % pieces:
        yield f"seq_len={config.seq_len} is not a multiple of {pieces}, as {layout} needs."
    if layout.context > 1 and config.device == "cpu":
        yield "torch's context parallelism needs a GPU, and this run is on the CPU."
    if layout.context > 1 and model.dropout:
        yield "torch's context parallelism has no attention dropout. Set model.dropout=0."
    if layout.pipeline > 1:
        yield from _pipeline(config, mesh, layout.pipeline, model.layers)


def _pipeline(config: Config, mesh: Mesh, stages: int, layers: int) -> Iterator[str]:
    if layers % stages:
        yield f"strategy.pipeline={stages} does not divide model.layers={layers}."
    if config.phase not in ("train", "forward_backward"):
        yield f"A pipeline interleaves its passes, so it has no phase={config.phase}."
    if config.precision.name == "fp16-mixed":
        yield "The stages of a pipeline cannot agree on a loss scale. Use precision=bf16-mixed."
    if config.executor.uses_cuda_graphs:
        yield "CUDA graphs would overwrite the outputs that a pipeline keeps for backward."
    if (
        mesh.schedule == "1f1b"
        and isinstance(config.grad_accum, int)
        and config.grad_accum < stages
    ):
        yield (
            f"strategy.schedule=1f1b needs a micro-batch for each of its {stages} stages, and "
            f"grad_accum is {config.grad_accum}. Raise it, or lower batch_size."
        )
