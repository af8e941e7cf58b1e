"""Lightning Thunder: as `thunder.jit`, or as the back end of torch.compile."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...plan.execschema import Compile, Thunder, ThunderFx
from ...records.case import Case
from ...workloads.base import Model, WorkloadError
from ...workloads.models import decoder
from .. import internals
from ..materialise import materialise
from ..world import World
from .base import Executor
from .compiled import compiled

_THUNDERS_NAMES = {
    "torch_compile": "torchcompile",
    "torch_compile_cat": "torchcompile_cat",
    "torch_compile_cross_entropy": "torchcompile_xentropy",
    "triton_cross_entropy": "triton",
}
# What takes the operations that no other executor wants.
_FALLBACKS = {"torch", "python"}
DDP_BUCKET_MB = 25.0


def thunder_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    names = options["executors"]
    return {
        "executors": names and [_THUNDERS_NAMES.get(name, name) for name in names],
        "cache": options["cache_mode"].replace("_", " "),
    }


def traced(options: ThunderFx, case: Case) -> Executor:
    thunder = _imported()
    settings = thunder_settings(vars(options))
    asked = settings["executors"] or []
    if absent := set(asked) - {executor.name for executor in thunder.get_all_executors()}:
        raise WorkloadError(f"Thunder could not load its executor {' or '.join(sorted(absent))}")
    if isinstance(options, Thunder):
        return _jit(options, case, settings)
    from thunder.dynamo import ThunderCompiler

    backend = ThunderCompiler(**settings)
    base = compiled(Compile(), backend)

    def functions() -> list[Any]:
        return [each for graph in backend.subgraph_infos for each in graph.thunder_compiled_fns]

    def splits() -> int:
        return sum(len(graph.split_reasons) for graph in backend.subgraph_infos)

    def warnings() -> list[str]:
        text = f"Thunder left {splits()} operations that it does not support to Inductor."
        return [*base.warnings(), *_doubts(functions(), asked), *([text] if splits() else [])]

    def rewrite(model: Model) -> None:
        _repeat_heads(model)
        # What Thunder hands on to Inductor fails inside Dynamo's splits at DDP's buckets.
        internals.keep_graphs_whole_under_ddp()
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
        raise WorkloadError(
            f"This Thunder does not import under torch {torch.__version__}: {error}"
        ) from error
    return thunder


def _jit(options: Thunder, case: Case, settings: dict[str, Any]) -> Executor:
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
        if case.strategy == "fsdp":
            return jit(model.module, _sharding(model, world, options, case))
        from thunder.distributed.transforms.ddp_v2 import DDPTransform

        if model.initialise is not None:
            materialise(model.module, model.initialise, world.device, world.device)
        size = case.strategy_args["bucket_cap_mb"] or DDP_BUCKET_MB
        return jit(model.module, [DDPTransform(dist.group.WORLD, size, broadcast_from=None)])

    return Executor(
        builds_kernels=True,
        rewrite=_repeat_heads,
        after_first_step=note_compile_time,
        model=jit,
        distribute=None if case.strategy == "single" else distribute,
        stats=lambda: _stats(jitted) | timing,
        warnings=lambda: _doubts(jitted, settings["executors"] or ()),
    )


def _sharding(model: Model, world: World, options: Thunder, case: Case) -> list[Any]:
    from thunder.distributed import FSDPBucketingStrategy, FSDPType
    from thunder.distributed.transforms.fsdp_v2 import FSDPTransform
    from thunder.transforms import MaterializationTransform

    wholes = dict(model.module.named_parameters()) if model.initialise is not None else {}

    @torch.no_grad()
    def fill(_: Any, sharded: nn.Module) -> None:
        for name, shard in sharded.named_parameters() if model.initialise is not None else ():
            _fill_shard(model.initialise, name, wholes[name], shard, world.rank)

    reshards = case.strategy_args["reshard_after_forward"]
    return [
        FSDPTransform(
            device=world.device,
            sharding_strategy=FSDPType.ZERO3 if reshards else FSDPType.ZERO2,
            bucketing_strategy=FSDPBucketingStrategy[options.bucketing.upper()],
            release_original_parameters=True,
            process_group=dist.group.WORLD,
        ),
        MaterializationTransform(world.device, init=fill),
    ]


def _fill_shard(
    initialise: Callable[[str, Tensor], None] | None,
    name: str,
    meta: Tensor,
    shard: Tensor,
    rank: int,
) -> None:
    """The last shards are padded with zeros."""
    assert initialise is not None
    initialise(name, whole := torch.empty_like(meta, device=shard.device))
    own = whole[rank * len(shard) : (rank + 1) * len(shard)]
    shard.zero_()[: len(own)].copy_(own)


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


def _doubts(functions: Sequence[Any], asked: Sequence[str]) -> list[str]:
    used, found = set(_operations(functions)), []
    if idle := [name for name in asked if name not in used]:
        found.append(f"Thunder gave no operation to its executor {' or '.join(idle)}.")
    if not used - _FALLBACKS:
        found.append("Thunder ran every operation through torch's eager kernels.")
    if _stats(functions)["cache_misses"] > len(functions):
        found.append("Thunder compiled more than once, so the times may include compiling.")
    return found
