"""Refuses a model benchmark that cannot work, before any worker starts.

Strategies and executors bring their own rules. Every rule sees a resolved device and precision.
"""

import math
from collections.abc import Iterator

from ...display.text import joined, plural
from ...errors import Infeasible, RequestError, refuse
from ...parallel.strategies import Fsdp, Mesh
from ...results.machine import Machine
from ...settings.network import Network
from ...settings.parser import given
from ...settings.training import ACCUMULATING_PHASES, ALWAYS_FUSED, Fp8
from ...settings.user_code import sizes_of
from ...workloads.models.base import LanguageSpec, SyntheticSpec
from ...workloads.models.specs import TransformerSpec
from ...workloads.ops.packages import how_to_install
from .config import Best, ModelConfig

# A worker that has imported torch holds about this much of its own.
WORKER_BYTES = 200 * 2**20


def check(config: ModelConfig) -> None:
    """Refuses what no machine with this device could run."""
    sizes_of(config.model)
    strategy = config.strategy
    refuse(
        _model(config),
        _batches(config),
        _generation(config),
        _step(config),
        strategy.conflicts(config),
    )
    refuse(config.executor.conflicts(config, strategy), _device(config))
    config.check_graph_options(config.executor)
    if config.global_batch_size and (layout := strategy.known_layout(config.world_size)):
        sizes = given(config.batch_size), given(config.grad_accum)
        split_batch(config.global_batch_size, layout.data, *sizes, largest=1)


def check_on(machine: Machine, config: ModelConfig, local_ranks: int) -> None:
    refuse(_missing(machine, config), config.executor.missing(config, machine))
    if local_ranks * WORKER_BYTES > machine.memory_bytes:
        raise Infeasible(
            f"world_size={local_ranks} would start more workers than the "
            f"{machine.memory_bytes / 2**30:.0f} GiB of this machine can hold."
        )


def check_search(config: ModelConfig) -> None:
    if config.search is None:
        return
    if config.profile or config.graphs:
        raise RequestError(
            "A search would take profile=true or graphs=true through all its trials. Add them to "
            "the command that it prints for the winner."
        )
    asked, needs = "search=batch", ["batch_size"]
    if isinstance(config.search, Best):
        goal = config.search.objective
        asked = f"search.objective={goal}"
        needs = {"tokens": ["batch_size", "seq_len"], "samples": needs}.get(goal.split("_")[0], [])
        if goal in ("energy_j", "tokens_per_j") and config.device == "cpu":
            raise RequestError(f"{asked} needs NVIDIA GPUs, whose energy NVML counts.")
    if absent := [name for name in needs if name not in sizes_of(config.model)]:
        raise RequestError(f"{asked} needs `{absent[0]}`, which the model does not take.")


def split_batch(
    total: int, ranks: int, batch_size: int | None, grad_accum: int | None, largest: int
) -> tuple[int, int]:
    """The micro-batch size and accumulation steps that give a global batch of `total`.

    If neither is given, a micro-batch is as large as it can be without passing `largest`.
    """
    product = ranks * (batch_size or 1) * (grad_accum or 1)
    factors = joined(
        plural(ranks, "data-parallel rank"),
        batch_size and f"batch_size={batch_size}",
        grad_accum and f"grad_accum={grad_accum}",
        by=" x ",
    )
    if batch_size and grad_accum and product != total:
        raise Infeasible(
            f"global_batch_size={total} contradicts {factors}, which is {product}. Leave one out."
        )
    if total % product:
        below = total // product * product
        near = joined(below, below + product, by=" or ")
        raise Infeasible(f"global_batch_size={total} is not a multiple of {factors}. Try {near}.")
    share = total // ranks
    if batch_size is None and grad_accum is not None:
        batch_size = share // grad_accum
    elif batch_size is None:
        batch_size = next(size for size in range(min(largest, share), 0, -1) if share % size == 0)
    return batch_size, share // batch_size


def _model(config: ModelConfig) -> Iterator[str]:
    model = config.model
    yield from model.conflicts()
    if (longest := model.longest()) and (given(config.seq_len) or 1) > longest:
        yield (
            f"seq_len={config.seq_len} is beyond the model's {longest} positions. "
            f"Add model.max_seq_len={config.seq_len}."
        )
    if not model.has_weights and config.strategy.communicates:
        yield f"This part of the model has no weights for strategy={config.strategy.name}."
    if config.checkpointing != "none" and not model.has_blocks:
        yield f"checkpointing={config.checkpointing} needs blocks, and this model.part has none."
    layers = getattr(model, "layers", None) or config.checkpoint_every
    if config.checkpointing != "none" and config.checkpoint_every > layers:
        yield f"checkpoint_every={config.checkpoint_every} is beyond model.layers={layers}."


def _batches(config: ModelConfig) -> Iterator[str]:
    model = config.model
    shortest = model.min_seq_len if isinstance(model, LanguageSpec) else None
    if not (shortest or (isinstance(model, SyntheticSpec) and model.fresh_batches)):
        return
    if isinstance(model, TransformerSpec) and model.part != "whole":
        yield f"model.part={model.part} has one fixed input. Fresh batches need the whole model."
    if not shortest:
        return
    if shortest > (given(config.seq_len) or shortest):
        yield f"model.min_seq_len={shortest} is more than seq_len={config.seq_len}."
    instead = "Use model.fresh_batches=true in place of model.min_seq_len."
    if (layout := config.strategy.layout_so_far(config.world_size)).data < layout.size:
        yield f"Tensor, context and pipeline parallelism need sequences of one length. {instead}"
    if config.executor.captures_step:
        yield f"A CUDA graph needs sequences of one length. {instead}"


def _generation(config: ModelConfig) -> Iterator[str]:
    if config.phase != "generate":
        return
    model, layout = config.model, config.strategy.layout_so_far(config.world_size)
    if not model.generates or getattr(model, "part", "whole") != "whole":
        yield "phase=generate needs a whole built-in transformer, or model=hf."
    if isinstance(model, LanguageSpec) and model.min_seq_len:
        yield "phase=generate has prompts of one length. Sweep over seq_len."
    length = (given(config.seq_len) or 1) + (given(config.new_tokens) or 0)
    if length > (model.longest() or length):
        yield (
            f"seq_len and new_tokens add up to {length}, beyond the model's {model.longest()} "
            f"positions. Add model.max_seq_len={length}."
        )
    is_mesh = isinstance(config.strategy, Mesh)
    if config.strategy.communicates and not (is_mesh and layout.size == layout.tensor):
        yield "phase=generate runs one copy of the model. Use strategy=single or strategy=tp."
    if not config.executor.generates or config.precision.name == "fp8":
        yield "phase=generate runs under executor=eager, compile or cudagraphs, and not in fp8."
    for name in ("breakdown", "emulate", "graphs"):
        if getattr(config, name):
            yield f"{name}=true does not go with phase=generate. profile=true does."


def _step(config: ModelConfig) -> Iterator[str]:
    if config.phase not in ACCUMULATING_PHASES and (given(config.grad_accum) or 1) > 1:
        yield (
            f"phase={config.phase} cannot accumulate gradients over {config.grad_accum} "
            "micro-batches. Use phase=train or phase=forward_backward, or a larger batch_size."
        )
    name, instead = config.optimizer, "Use optimizer_impl=foreach."
    if not config.has_implementations and config.optimizer_impl != "auto":
        yield f"optimizer_impl is for torch's own optimizers, and not for {config.optimizer_name}."
    if config.optimizer_name != name != "adamw":
        yield f"optimizer._target_ contradicts optimizer={name}. Leave one out."
    if isinstance(fp8 := config.precision, Fp8) and fp8.all_gather:
        known = config.strategy.known_layout(config.world_size)
        unsharded = known and not config.strategy.shards_weights(config.world_size)
        if fp8.recipe != "tensorwise" or not isinstance(config.strategy, Fsdp) or unsharded:
            yield "precision.all_gather=true needs precision.recipe=tensorwise, and FSDP2."
    if config.numerics.gathered and not config.strategy.gathered_dtype:
        yield f"precision={config.precision.name} is FSDP's. Add +strategy=fsdp."
    if config.phase == "train" and config.optimizer_impl == "fused":
        if name not in (*ALWAYS_FUSED, "sgd", "adagrad"):
            yield f"torch has no fused {name}. {instead}"
        if name == "sgd" and config.device == "cpu" and config.precision.name == "bf16":
            yield f"torch's fused sgd leaves bfloat16 weights unchanged on the CPU. {instead}"
    if config.duration_s and (config.emulate or config.search):
        yield "duration_s is a burn-in of one job on real ranks, not for emulate or search."
    if config.duration_s and config.duration_s >= (config.timeout_s or math.inf):
        yield f"timeout_s={config.timeout_s:g} would end the burn-in before duration_s."
    if config.gpu_hour_price and not config.train_tokens:
        yield "gpu_hour_price needs train_tokens."
    if config.train_tokens and config.phase != "train":
        yield f"train_tokens is for phase=train, not for phase={config.phase}."
    if config.network != Network() and not config.emulate:
        yield "The network settings are for a forecast. Add emulate=true."


def _device(config: ModelConfig) -> Iterator[str]:
    if config.precision.name in ("tf32", "fp8") and config.device != "cuda":
        yield f"precision={config.precision.name} needs a CUDA GPU, not device={config.device}."
    if config.device == "accelerator" and (config.breakdown or config.emulate):
        asked = "emulate" if config.emulate else "breakdown"
        yield f"{asked}=true does not go with device=accelerator. Use device=cuda."


def _missing(machine: Machine, config: ModelConfig) -> Iterator[str]:
    precision, numerics = config.precision.name, config.numerics
    for name in config.model.packages:
        if not machine.versions.get(name):
            yield f"This model needs {name}. To install it, {how_to_install(name)}"
    if (
        config.phase == "train"
        and config.optimizer == "adamw8bit"
        and not machine.versions.get("torchao")
    ):
        yield f"optimizer=adamw8bit needs torchao. To install it, {how_to_install('torchao')}"
    if config.device != "cuda":
        return
    if not machine.gpus:
        yield f"device=cuda needs a GPU, and {machine.why_no_gpu}. Use device=cpu."
    gpu = machine.gpus[0]
    if gpu.capability < (8, 0) and (numerics.tf32 or numerics.compute == "bfloat16"):
        yield (
            f"precision={precision} needs an Ampere GPU or a later one, not a {gpu.name}. "
            "Use precision=fp16-mixed."
        )
    if precision == "fp8" and gpu.capability < (8, 9):
        yield f"precision=fp8 needs an Ada GPU or a later one, not a {gpu.name}."
    if precision == "fp8" and not machine.versions.get("torchao"):
        yield f"precision=fp8 needs torchao. To install it, {how_to_install('torchao')}"
