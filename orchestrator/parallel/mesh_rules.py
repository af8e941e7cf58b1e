"""Why a layout cannot run a model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..settings.parser import given
from ..settings.training import ACCUMULATING_PHASES, TrainingConfig
from ..workloads.models.hf_config import text_sizes
from ..workloads.models.specs import DecoderSpec, HfSpec, OwnSpec, TransformerSpec
from .layout import Layout

if TYPE_CHECKING:
    from .strategies import Mesh


def conflicts(mesh: Mesh, config: TrainingConfig) -> Iterator[str]:
    layout, model = mesh.layout_so_far(config.world_size), config.model
    known = mesh.known_layout(config.world_size) is not None
    if known and layout.data * layout.context == 1:
        if config.numerics.gathered:
            yield f"precision=bf16-fsdp is FSDP's, and {layout} has no ranks to shard over."
        for name in ("param_dtype", "reduce_dtype", "cpu_offload"):
            if getattr(mesh, name):
                yield f"strategy.{name} is FSDP's, and {layout} has no ranks to shard over."
    built_in = isinstance(model, TransformerSpec) and model.part == "whole"
    takers = {
        "tensor": (isinstance(model, HfSpec | OwnSpec), ", model=hf and your own model"),
        "pipeline": (isinstance(model, HfSpec), " and the decoders of model=hf"),
        "context": (False, ""),
        "expert": (False, ""),
    }
    for name, (takes, others) in takers.items():
        if getattr(layout, name) > 1 and not (built_in or takes):
            yield (
                f"{name.capitalize()} parallelism (strategy.{name}) supports only whole built-in "
                f"transformers{others}. Use strategy=ddp, fsdp or hsdp for this model."
            )
    layers = getattr(model, "layers", None)
    if isinstance(model, TransformerSpec):
        yield from _tensor_and_context(config, model, layout)
        yield from _experts(mesh, config, layout, known)
    elif layout.tensor * layout.pipeline > 1:
        sizes = text_sizes(model.id, model.revision) if isinstance(model, HfSpec) else {}
        layers = layers or sizes.get("num_hidden_layers")
        yield from _by_own_plan(config, sizes, layout)
    if layout.pipeline > 1:
        yield from _pipeline(mesh, config, layout.pipeline, layers)
    if mesh.async_tensor and known:
        yield from _overlap(config, layout, built_in)


def _tensor_and_context(
    config: TrainingConfig, model: TransformerSpec, layout: Layout
) -> Iterator[str]:
    routed = isinstance(model, DecoderSpec) and model.mlp == "moe"
    if routed and layout.expert % layout.tensor:
        yield (
            f"strategy.tensor={layout.tensor} cannot split a mixture of experts. Its ranks hold "
            f"whole experts, so add strategy.expert={layout.tensor} or a multiple of it."
        )
    for name in ("heads", "kv_heads", "vocab_size", *["mlp_width"] * (not routed)):
        if (size := getattr(model, name, None)) and size % layout.tensor:
            yield f"strategy.tensor={layout.tensor} does not divide model.{name}={size}."
    # A context rank has two chunks of each sequence, and sequence parallelism splits those again.
    chunks = layout.context * math.lcm(layout.tensor, 2 if layout.context > 1 else 1)
    if (given(config.seq_len) or chunks) % chunks and config.phase != "generate":
        yield f"seq_len={config.seq_len} is not a multiple of {chunks}, as {layout} needs."
    if layout.context > 1 and config.device != "cuda":
        yield f"torch's context parallelism needs a GPU with CUDA, not device={config.device}."
    if layout.context > 1 and model.dropout:
        yield "torch's context parallelism has no attention dropout. Set model.dropout=0."


def _experts(mesh: Mesh, config: TrainingConfig, layout: Layout, known: bool) -> Iterator[str]:
    model, asked = config.model, f"strategy.expert={layout.expert}"
    if layout.expert == 1:
        return
    if not isinstance(model, DecoderSpec) or model.mlp != "moe":
        yield f"{asked} needs a mixture of experts, such as model=mixtral-8x7b."
    elif model.experts % layout.expert:
        yield f"{asked} does not divide model.experts={model.experts}."
    if known and layout.sharers % layout.expert:
        yield (
            f"{asked} takes its ranks from shard x context x tensor, which is {layout.sharers} "
            "here. That must be a multiple of it."
        )
    if mesh.wrap != "block" or config.phase == "generate":
        yield f"{asked} needs strategy.wrap=block, and does not go with phase=generate."
    if config.numerics.loss_scaling or "float16" in (mesh.param_dtype, mesh.reduce_dtype):
        yield f"{asked} does not go with float16. Use precision=bf16-mixed or bf16-fsdp."


def _by_own_plan(config: TrainingConfig, sizes: dict[str, int], layout: Layout) -> Iterator[str]:
    if layout.tensor == 1:
        return
    for name in ("num_attention_heads", "num_key_value_heads"):
        if sizes.get(name, 0) % layout.tensor:
            yield f"strategy.tensor={layout.tensor} does not divide its {name}, {sizes[name]}."
    if getattr(config.model, "lora_rank", None):
        yield "A model's tp_plan does not know LoRA's layers. Use strategy=fsdp."
    if config.phase == "generate" or config.numerics.loss_scaling:
        yield "Under a model's own tp_plan there is no phase=generate and no precision=fp16-mixed."


def _pipeline(mesh: Mesh, config: TrainingConfig, ranks: int, layers: int | None) -> Iterator[str]:
    stages, asked = ranks * mesh.stages_per_rank, f"strategy.schedule={mesh.schedule}"
    if mesh.cpu_offload:
        yield "strategy.cpu_offload does not go with a pipeline."
    if layers and layers < stages - (2 if mesh.balance == "cost" else 0):
        yield f"{asked} on strategy.pipeline={ranks} has {stages} stages, for only {layers} layers."
    if config.phase not in ACCUMULATING_PHASES:
        yield f"A pipeline interleaves its passes, so it has no phase={config.phase}."
    if config.numerics.loss_scaling:
        yield "The stages of a pipeline cannot agree on a loss scale. Use precision=bf16-mixed."
    if getattr(config.model, "lora_rank", None):
        yield "A pipeline does not go with model.lora_rank. Use strategy=fsdp."
    if mesh.schedule == "zero_bubble" and config.checkpointing != "none":
        yield f"{asked} would recompute a block for each of its weights. Use interleaved_1f1b."
    micro_batches = given(config.grad_accum) or ranks
    if mesh.schedule == "1f1b" and micro_batches < ranks:
        yield (
            f"{asked} needs a micro-batch for each of its {ranks} stages, and "
            f"grad_accum is {config.grad_accum}. Raise it, or lower batch_size."
        )
    if mesh.interleaves and micro_batches % ranks:
        yield (
            f"{asked} needs a multiple of {ranks} micro-batches, and grad_accum is "
            f"{config.grad_accum}. Change it, or batch_size."
        )
    if not mesh.interleaves and mesh.virtual_stages != type(mesh).virtual_stages:
        yield f"strategy.virtual_stages is for interleaved_1f1b and zero_bubble, not for {asked}."


def _overlap(config: TrainingConfig, layout: Layout, built_in: bool) -> Iterator[str]:
    if layout.tensor == 1 or not built_in or config.phase == "generate":
        yield "strategy.async_tensor=true needs strategy.tensor, and to train a built-in model."
    if config.device != "cuda" or config.emulate:
        yield "strategy.async_tensor=true writes to other GPUs' memory, so it needs real ones."
