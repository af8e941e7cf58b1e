"""Every use of torch's private interfaces. Tests with real ranks and compiles cover each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


@dataclass(frozen=True)
class CompilerCounts:
    """What torch.compile has done in this process."""

    graphs: int
    graph_breaks: int
    recompiles: int
    cache_hits: int
    cache_misses: int
    cuda_graph_skips: int
    hit_recompile_limit: bool


def compiler_counts() -> CompilerCounts:
    inductor = counters["inductor"]
    refusals = (*counters["unimplemented"], *counters["graph_break"])
    return CompilerCounts(
        # Dynamo's own count, in which DDP's splits at bucket borders are no new graphs.
        graphs=counters["stats"]["unique_graphs"],
        graph_breaks=sum(counters["graph_break"].values()),
        recompiles=sum(count - 1 for count in FRAME_COMPILE_COUNTER.values()),
        cache_hits=inductor["fxgraph_cache_hit"],
        cache_misses=inductor["fxgraph_cache_miss"] + inductor["fxgraph_cache_bypass"],
        cuda_graph_skips=inductor["cudagraph_skips"],
        hit_recompile_limit=any("recompile limit" in text.lower() for text in refusals),
    )


def allow_more_compiles(count: int) -> None:
    """Raises the number of versions of one function after which Dynamo falls back to eager."""
    torch._dynamo.config.recompile_limit += count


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


def _blocking_calls(module: nn.Module) -> Iterator[tuple[Any, str]]:
    if isinstance(module, DistributedDataParallel):
        yield module, "_sync_buffers"
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            state: Any = unit._get_fsdp_state()
            # torch 2.11 has one group of parameters in a unit; later releases have a list.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                for name in ("pre_forward", "pre_backward", "post_backward"):
                    yield group, name
