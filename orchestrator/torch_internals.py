"""Every use of torch's private interfaces. Tests with real ranks and compiles cover each."""

import functools
import json
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import nn
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch._dynamo.utils import counters
from torch._subclasses import fake_tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
_KEPT: list[Any] = []
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
# What an operator raises if it cannot run on fake tensors.
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
functional_collectives: Any = torch.ops._c10d_functional
_ops = functional_collectives
_group_named: Any = torch.distributed.distributed_c10d._resolve_process_group
copy_each = torch._foreach_copy_
# torch 2.13 gave it a new name.
all_gather_into = getattr(
    torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor
)
_FSDP_WAITS = ("pre_forward", "pre_backward", "post_backward")


@dataclass(frozen=True)
class CompilerCounts:
    """What torch.compile has done in this process."""

    graphs: int
    graph_breaks: int
    recompiles: int
    cache_hits: int
    cache_misses: int
    cuda_graph_skips: int
    recompile_limit_hits: int


def compiler_counts() -> CompilerCounts:
    inductor = counters["inductor"]
    refusals = (*counters["unimplemented"].items(), *counters["graph_break"].items())
    return CompilerCounts(
        # Dynamo's own count, in which DDP's splits at bucket borders are no new graphs.
        graphs=counters["stats"]["unique_graphs"],
        graph_breaks=sum(counters["graph_break"].values()),
        recompiles=sum(count - 1 for count in FRAME_COMPILE_COUNTER.values()),
        cache_hits=inductor["fxgraph_cache_hit"],
        cache_misses=inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
        cuda_graph_skips=inductor["cudagraph_skips"],
        recompile_limit_hits=sum(n for text, n in refusals if "recompile limit" in text.lower()),
    )


def reset_compiler() -> None:
    """Forgets compiled code, counts and callbacks. The cache on disk stays."""
    torch.compiler.reset()
    counters.clear()


def compiler_switches() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """How to read and set the settings of Dynamo and Inductor, each as a whole."""
    from torch._inductor import config as inductor

    def restore(config: Any, saved: dict[str, Any]) -> None:
        for name, value in config.get_config_copy().items():
            if name in saved and saved[name] != value:
                setattr(config, name, saved[name])

    configs: tuple[Any, ...] = (torch._dynamo.config, inductor)
    return [(config.get_config_copy, functools.partial(restore, config)) for config in configs]


def set_deterministic(on: bool) -> None:
    torch._C._set_deterministic_algorithms(on)


def all_gather_rows(x: torch.Tensor, size: int, group: str) -> torch.Tensor:
    if _is_traced():
        return _ops.wait_tensor(_ops.all_gather_into_tensor(x, size, group))
    rows = x.new_empty((size * len(x), *x.shape[1:]))
    _group_named(group)._allgather_base(rows, x).wait()
    return rows


def reduce_scatter_rows(x: torch.Tensor, size: int, group: str) -> torch.Tensor:
    if _is_traced():
        return _ops.wait_tensor(_ops.reduce_scatter_tensor(x, "sum", size, group))
    rows = x.new_empty((len(x) // size, *x.shape[1:]))
    _group_named(group)._reduce_scatter_base(rows, x).wait()
    return rows


def _is_traced() -> bool:
    """Compilers and selective checkpointing need functional collectives, which cost more."""
    return torch.compiler.is_compiling() or has_dispatch_mode()


def release_collectives(device: torch.device) -> None:
    """NCCL's group holds DDP's buckets until a later collective finds their work retired."""
    group: Any = torch.distributed.group.WORLD
    group._wait_for_pending_works()
    torch.distributed.all_reduce(torch.zeros(1, device=device))
    torch.cuda.synchronize(device)


@contextmanager
def intercepted_collectives(
    names: Iterable[str],
    handle: Callable[[str, tuple[Any, ...], Any], tuple[list[torch.Tensor], Any] | None],
) -> Iterator[None]:
    """Calls `handle` with the name, arguments and group of each collective, in any thread.

    If it returns tensors, they are the result and nothing is sent. A function beside them is called
    when they are waited for. DDP's reducer and compiled graphs call collectives from C++, so the
    dispatcher is the only place that sees them all.
    """
    # C++ does not keep their Python halves alive.
    watched: list[_WatchedWork] = []
    c10d: Any = torch._C._distributed_c10d
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey

    def intercept(name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.c10d, name).default
        group_at = [own.name for own in operator._schema.arguments].index("process_group")
        returns_outputs = len(operator._schema.returns) == 2

        def kernel(keys: Any, *args: Any) -> Any:
            group = torch.distributed.ProcessGroup.unbox(args[group_at])
            result = None if keys.has(key.Meta) else handle(name, args, group)
            if result is None:
                return operator._handle.redispatch_boxed(keys.remove(key.BackendSelect), *args)
            future: torch.futures.Future[Any] = torch.futures.Future()
            future.set_result(result[0])
            if result[1] is None:
                work = c10d._create_work_from_future(future).boxed()
            else:
                watched.append(_WatchedWork(future, result[1]))
                work = watched[-1].boxed()  # type: ignore[attr-defined]
            return (args[0], work) if returns_outputs else work

        never_compile(kernel, nor_its_calls=True)
        return kernel

    with warnings.catch_warnings():
        # An inner block replaces the outer one's kernels until it ends, as it should.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in names:
            library.impl(
                name, intercept(name), "BackendSelect", with_keyset=True, allow_override=True
            )
    try:
        yield
    finally:
        library._destroy()
        watched.clear()


class _WatchedWork(torch.distributed.Work):
    """It outlives its collective, so it lets go of the future, which holds the tensors."""

    def __init__(self, future: Any, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._future, self._on_wait = future, on_wait

    def wait(self, timeout: Any = None) -> bool:
        self._future = None
        self._on_wait()
        return True

    def get_future(self) -> Any:
        future, self._future = self._future, None
        return future


def schedule_actions(kind: Any, ranks: int, chunks: int, micro_batches: int) -> list[list[Any]]:
    """What each rank does under an interleaved schedule of torch's, which needs no real stages."""
    like = {"num_stages": ranks * chunks, "group_size": ranks, "group_rank": 0, "submod": None}
    stages = [SimpleNamespace(stage_index=ranks * chunk, **like) for chunk in range(chunks)]
    order = kind(stages, micro_batches, loss_fn=print).pipeline_order_with_comms
    return [
        [(own.computation_type.value, own.stage_index, own.microbatch_index) for own in order[rank]]
        for rank in range(ranks)
    ]


@contextmanager
def fake_process_group(rank: int, size: int, device: torch.device) -> Iterator[None]:
    from torch.distributed.tensor import _redistribute, debug
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    yield
    torch.distributed.destroy_process_group()
    # They hold meshes that equal those of the next world, and name this one's groups.
    debug._clear_sharding_prop_cache()
    # Each thread has such a cache, and a GPU's backward runs in a thread of its own.
    with torch.enable_grad():
        inner = torch.zeros((), device=device, requires_grad=True).clone()
        inner.register_hook(lambda _: debug._clear_sharding_prop_cache())
        inner.backward()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


class _LocalWeight(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Any) -> torch.Tensor:
        context.spec = weight._spec
        return weight._local_tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return DTensor(gradient.contiguous(), context.spec, requires_grad=False)


def local_weight(weight: Any) -> torch.Tensor:
    """As `to_local`, which works out the layout of the gradient anew in every backward."""
    return weight.to_local() if torch.compiler.is_compiling() else _LocalWeight.apply(weight)


def hide_hooks_from_checkpoints(layer: nn.Module) -> None:
    """Selective checkpointing needs the same operators twice, and FSDP's depend on prefetching."""
    modes = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)

    @torch.compiler.disable
    def hidden(hook: Callable[..., Any], *args: Any) -> Any:
        inside = isinstance(_python_dispatch._get_current_dispatch_mode(), modes)
        with _python_dispatch._pop_mode_temporarily() if inside else nullcontext():
            return hook(*args)

    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        hooks.update({key: functools.partial(hidden, hook) for key, hook in hooks.items()})


def overlap_tensor_parallelism(group: Any) -> None:
    """Has Inductor cut each matmul and its collective into pieces, on symmetric memory."""
    from torch._inductor import config
    from torch.distributed import _symmetric_memory

    config._micro_pipeline_tp = True
    _symmetric_memory.enable_symm_mem_for_group(group)


def enable_ring_attention() -> None:
    """Has attention on DTensors that are sharded by position pass keys and values around."""
    from torch.distributed.tensor.experimental import _context_parallel

    _context_parallel._enable_context_parallel_dispatcher()


def free_matmul_workspaces() -> None:
    """cuBLAS keeps one for each thread and stream, inside torch's allocator."""
    torch._C._cuda_clearCublasWorkspaces()


def allow_more_compiles(count: int) -> None:
    """Raises the number of versions of one function after which Dynamo falls back to eager."""
    torch._dynamo.config.recompile_limit += count


def keep_graphs_whole_under_ddp() -> None:
    torch._dynamo.config.optimize_ddp = False


def on_compilation(start: Callable[[], None], end: Callable[[], None]) -> None:
    """Has torch call these around tracing, the late compile of a backward, and graph capture."""
    torch._dynamo.callback_handler.register_start_callback(lambda _: start())
    torch._dynamo.callback_handler.register_end_callback(lambda _: end())


def after_backward_compute(callback: Callable[[], None]) -> None:
    """From inside backward: runs `callback` after the last gradient, before later callbacks."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wrap_blocking_calls(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Applies `wrap` to each method in which DDP or FSDP may wait for another rank.

    The wait at the end of backward is not among them: `after_backward_compute` marks its start.
    """
    for owner, name in _blocking_calls(module):
        setattr(owner, name, torch.compiler.disable(wrap(getattr(owner, name))))


def blocking_methods() -> list[tuple[type, str]]:
    """The same methods as of their classes, for a model that is not at hand."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return [(DistributedDataParallel, "_sync_buffers"), *((FSDPParamGroup, n) for n in _FSDP_WAITS)]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def never_compile(function: Any, nor_its_calls: bool = False) -> None:
    """Unlike torch.compiler.disable, this breaks no graph and costs nothing per call."""
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    inner = FrameAction.SKIP if nor_its_calls else FrameAction.DEFAULT
    strategy = FrameExecStrategy(FrameAction.SKIP, inner)
    torch._dynamo.eval_frame.set_code_exec_strategy(function.__code__, strategy)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def is_model_parallel(module: nn.Module) -> bool:
    """Whether weights are DTensors that are split in another way than FSDP and HSDP split them."""
    fsdp = any(isinstance(unit, FSDPModule) for unit in module.modules())
    for weight in module.parameters():
        if placements := getattr(weight, "placements", ()):
            hybrid = len(placements) == 2 and placements[0].is_replicate()
            if not fsdp or not (len(placements) == 1 or hybrid):
                return True
    return False


def whole_parameters(modules: Iterable[nn.Module]) -> int | None:
    """None under FSDP1, whose ranks have only their flat shards."""
    together = nn.ModuleList(modules)
    if any(isinstance(unit, FullyShardedDataParallel) for unit in together.modules()):
        return None
    return sum(weight.numel() for weight in together.parameters()) or None


def _blocking_calls(module: nn.Module) -> Iterator[tuple[Any, str]]:
    if isinstance(module, DistributedDataParallel):
        yield module, "_sync_buffers"
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            state: Any = unit._get_fsdp_state()
            # torch 2.11 has one group of parameters in a unit; later releases have a list.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for name in _FSDP_WAITS:
                    yield group, name


@contextmanager
def watched_fsdp(on_call: Callable[[str, tuple[str, ...]], None]) -> Iterator[None]:
    """Calls `on_call` before each collective of FSDP2, with its kind and its parameters' names."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

    def watched(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
            on_call(kind, tuple([own._param_fqn or "" for own in parameters]))
            return function(parameters, *args, **kwargs)

        return call

    gather, reduce = groups.foreach_all_gather, groups.foreach_reduce
    with mock.patch.multiple(
        groups,
        foreach_all_gather=watched("all_gather", gather),
        foreach_reduce=watched("reduce_scatter", reduce),
    ):
        yield


def flight_records() -> list[dict[str, Any]]:
    """The latest collectives of this process. gloo and NCCL each have a recorder."""
    c10d = torch._C._distributed_c10d
    dumps = (getattr(c10d, name, None) for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"))
    return [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", ())]


def bind_to_numa_node(gpu: int) -> None:
    """As torchrun's --numa-binding=node, which cannot be used without numactl or after a fork."""
    from torch.numa import binding

    cpus = binding._node_get_logical_cpus_to_bind_to(gpu_index=gpu)
    binding._bind_all_threads_in_current_process_to_logical_cpus(logical_cpu_indices=cpus)


def record_memory_history(on: bool) -> None:
    """Has CUDA's allocator note what it does, and for which line of Python."""
    torch.cuda.memory._record_memory_history(
        "all" if on else None, stacks="python", max_entries=200_000
    )


def memory_snapshot() -> bytes:
    """The file that pytorch.org/memory_viz opens."""
    return pickle.dumps(torch.cuda.memory._snapshot())


def hold_stream(milliseconds: float) -> None:
    """Keeps the current stream busy for at least that long, at any clock up to 2.5 GHz."""
    torch.cuda._sleep(int(milliseconds * 2.5e6))


@contextmanager
def device_events() -> Iterator[list[tuple[str, int, int, int]]]:
    """Afterwards the list holds the name, start, end and stream of all that the GPU ran."""
    events: list[tuple[str, int, int, int]] = []
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as run:
        yield events
    assert run.kineto_results is not None
    # The raw events: turning them into torch's FunctionEvents costs more than a small case does.
    for event in run.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            start, stream = event.start_ns(), event.device_resource_id()
            events.append((event.name(), start, start + event.duration_ns(), stream))


@contextmanager
def host_allocations() -> Iterator[list[int]]:
    """Afterwards the list holds the bytes that torch's CPU allocator took (+) and freed (-)."""
    changes: list[int] = []
    profiler = torch._C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
    )
    # The legacy profiler, which starts in microseconds and does not involve CUPTI.
    torch.autograd._enable_profiler_legacy(config)
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    for events in threads:
        changes += [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


def script_like(wrapper: Any, original: Any) -> None:
    """Lets TorchScript take `wrapper` for the builtin that it wraps, if that is one."""
    from torch.jit import _builtins

    if (name := _builtins._find_builtin(original)) is not None:
        _builtins._register_builtin(wrapper, name)
        # The table goes by id, which must not pass to another function.
        _KEPT.append(wrapper)


def in_fake_mode() -> bool:
    """As while DTensor works out the shapes of an operator's outputs."""
    return torch._guards.active_fake_mode() is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((own.name for own in operator._schema.arguments), args, strict=False)) | kwargs


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """What a tensor subclass, such as torchao's quantised state, really holds."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
