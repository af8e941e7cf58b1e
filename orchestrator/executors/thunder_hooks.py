"""The worker's side of executor=thunder and executor=thunderfx."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import torch_internals
from ..parallel.materialise import materialise
from ..parallel.mesh import World
from ..parallel.strategies import Ddp, Fsdp, strategy_of
from ..results.case import Case
from ..results.warnings import Notice, warning
from ..workloads.base import Model, WorkloadError
from ..workloads.models import decoder
from .base import Hooks
from .compile import Compile

# What takes the operations that no other executor wants.
_FALLBACKS = {"torch", "python"}
DDP_BUCKET_MB = 25.0


def _loaded_executors(settings: Mapping[str, Any]) -> list[str]:
    asked = settings["executors"] or []
    if absent := set(asked) - {executor.name for executor in _imported().get_all_executors()}:
        raise WorkloadError(f"Thunder could not load its executor {' or '.join(sorted(absent))}")
    return asked


def as_backend(settings: Mapping[str, Any], case: Case) -> Hooks:
    asked = _loaded_executors(settings)
    from thunder.dynamo import ThunderCompiler

    backend = ThunderCompiler(**settings)
    base = Compile(name="compile").hooks(case, backend)

    def functions() -> list[Any]:
        return [each for graph in backend.subgraph_infos for each in graph.thunder_compiled_fns]

    def splits() -> int:
        return sum(len(graph.split_reasons) for graph in backend.subgraph_infos)

    def warnings() -> list[Notice]:
        text = f"Thunder left {splits()} operations that it does not support to Inductor."
        split = [warning("thunder_splits", text, splits=splits())] if splits() else []
        return [*base.warnings(), *_warnings(functions(), asked), *split]

    def rewrite(model: Model) -> None:
        _repeat_heads(model)
        # What Thunder hands on to Inductor fails inside Dynamo's splits at DDP's buckets.
        torch_internals.keep_graphs_whole_under_ddp()
        assert base.rewrite is not None
        base.rewrite(model)

    return replace(
        base,
        builds_kernels=True,
        rewrite=rewrite,
        stats=lambda: _stats(functions()) | {"splits": splits()},
        warnings=warnings,
    )


def _repeat_heads(model: Model) -> None:
    """Thunder's attention does not take `enable_gqa`."""
    for module in model.module.modules():
        if isinstance(module, decoder.Attention):
            module.repeats_heads = True


def _imported() -> Any:
    try:
        import thunder
    except (ImportError, AttributeError) as error:
        cause = f"This Thunder does not import under torch {torch.__version__}"
        raise WorkloadError(f"{cause}: {error}") from error
    return thunder


def as_jit(settings: Mapping[str, Any], bucketing: str, case: Case) -> Hooks:
    asked, strategy = _loaded_executors(settings), strategy_of(case)
    jitted: list[Any] = []
    timing: dict[str, float] = {}

    def jit(module: nn.Module, transforms: Sequence[Any] = ()) -> nn.Module:
        jitted.append(_imported().jit(module, transforms=list(transforms), **settings))
        return jitted[-1]

    def note_compile_time() -> None:
        stats = _imported().compile_stats(jitted[0])
        spent_ns = stats.last_trace_construction_time() - (
            stats.last_trace_host_execution_stop - stats.last_trace_host_execution_start
        )
        timing["compile_s"] = round(spent_ns / 1e9, 3)

    def distribute(model: Model, world: World) -> nn.Module:
        if isinstance(strategy, Fsdp):
            return jit(model.module, _sharding(model, world, bucketing, strategy))
        assert isinstance(strategy, Ddp)
        from thunder.distributed.transforms.ddp_v2 import DDPTransform

        if model.initialise is not None:
            materialise(model.module, model.initialise, world.device, world.device)
        size = strategy.bucket_cap_mb or DDP_BUCKET_MB
        return jit(model.module, [DDPTransform(dist.group.WORLD, size, broadcast_from=None)])

    return Hooks(
        builds_kernels=True,
        rewrite=_repeat_heads,
        after_first_step=note_compile_time,
        model=jit,
        distribute=distribute if strategy.communicates else None,
        uses_dynamo=None,
        stats=lambda: _stats(jitted) | timing,
        warnings=lambda: list(_warnings(jitted, asked)),
    )


def _sharding(model: Model, world: World, bucketing: str, strategy: Fsdp) -> list[Any]:
    from thunder.distributed import FSDPBucketingStrategy, FSDPType
    from thunder.distributed.transforms.fsdp_v2 import FSDPTransform
    from thunder.transforms import MaterializationTransform

    wholes = dict(model.module.named_parameters()) if model.initialise is not None else {}

    @torch.no_grad()
    def fill(_: Any, sharded: nn.Module) -> None:
        if model.initialise is None:
            return
        for name, shard in sharded.named_parameters():
            model.initialise(name, whole := torch.empty_like(wholes[name], device=shard.device))
            own = whole[world.rank * len(shard) : (world.rank + 1) * len(shard)]
            # The last shards are padded with zeros.
            shard.zero_()[: len(own)].copy_(own)

    reshards = strategy.reshard_after_forward
    return [
        FSDPTransform(
            device=world.device,
            sharding_strategy=FSDPType.ZERO3 if reshards else FSDPType.ZERO2,
            bucketing_strategy=FSDPBucketingStrategy[bucketing.upper()],
            release_original_parameters=True,
            process_group=dist.group.WORLD,
        ),
        MaterializationTransform(world.device, init=fill),
    ]


def _operations(functions: Sequence[Any]) -> Iterator[str]:
    """For each call in the final traces, the name of the executor that makes it."""
    for stats in map(_imported().compile_stats, functions):
        for traces in filter(None, (stats.last_traces, stats.last_backward_traces)):
            owners = (call.sym.executor for call in traces[-1].bound_symbols)
            yield from (str(owner.name) for owner in owners if owner is not None)


def _stats(functions: Sequence[Any]) -> dict[str, Any]:
    found = list(map(_imported().compile_stats, functions))
    return {
        "calls_by_executor": dict(Counter(_operations(functions))),
        "cache_hits": sum(stats.cache_hits for stats in found),
        "cache_misses": sum(stats.cache_misses for stats in found),
    }


def _warnings(functions: Sequence[Any], asked: Sequence[str]) -> Iterator[Notice]:
    used = set(_operations(functions))
    if idle := [name for name in asked if name not in used]:
        text = f"Thunder gave no operation to its executor {' or '.join(idle)}."
        yield warning("thunder_executor_unused", text, executors=idle)
    if not used - _FALLBACKS:
        yield warning("executor_idle", "Thunder ran every operation through torch's eager kernels.")
    if _stats(functions)["cache_misses"] > len(functions):
        text = "Thunder compiled more than once, so the times may include compiling."
        yield warning("recompiled", text)
