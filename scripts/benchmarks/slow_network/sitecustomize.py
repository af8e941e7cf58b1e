"""Puts the ranks of a job on a slow ring. forecast_error.py has Python import this at start-up.

SLOW_NETWORK holds the bandwidth in GB/s, a hop's latency in microseconds, and `blocks` or
`overlaps`, which says whether an all-reduce holds up its caller. The delays share no code
with the forecast. After each step of the optimizer, a rank prints the sum of its delays.
Each block of the model also sleeps for BLOCK_MS in forward, and twice that in backward.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# For each operator: the argument with the whole buffer, and how often the data goes round.
RINGS = {"allreduce_": (0, 2), "_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1)}
RINGS |= {"allgather_into_tensor_coalesced_": (0, 1), "reduce_scatter_tensor_coalesced_": (1, 1)}
RINGS |= {"alltoall_base_": (1, 1), "recv_": (0, 1)}


def install(gb_per_s: float, latency_us: float, overlaps: bool) -> Any:
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    private: Any = torch._C
    library, key = torch.library.Library("c10d", "IMPL"), "ADInplaceOrView"
    delays_s: list[float] = []
    link = ThreadPoolExecutor(1)

    def account(*_: Any) -> None:
        print(f"delayed by {sum(delays_s) * 1e3} ms")
        delays_s.clear()

    def delay_s(name: str, args: tuple[Any, ...]) -> float:
        place, rounds = RINGS[name]
        tensors = args[place] if isinstance(args[place], list) else [args[place]]
        ranks = dist.ProcessGroup.unbox(args[1 if name in ("recv_", "allreduce_") else 2]).size()
        size = sum(tensor.nbytes for tensor in tensors)
        hops, chunk = (1, size) if name == "recv_" else (rounds * (ranks - 1), size / ranks)
        return hops * (latency_us / 1e6 + chunk / gb_per_s / 1e9)

    def later(tensors: Any, work: Any, wait_s: float) -> Any:
        """The link carries one thing at a time, once both ends are ready."""
        future: Any = torch.futures.Future()

        def carry() -> None:
            dist.Work.unbox(work).wait()
            time.sleep(wait_s)
            future.set_result(tensors)

        link.submit(carry)
        return private._distributed_c10d._create_work_from_future(future).boxed()

    def slowed(name: str) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any) -> Any:
            hidden = name == "recv_" or (overlaps and name == "allreduce_")
            delays_s.append(wait_s := delay_s(name, args))
            time.sleep(0.0 if hidden else wait_s)
            rest = keys.remove(getattr(private.DispatchKey, key))
            result = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed(rest, *args)
            if name == "recv_":
                return later(args[0], result, wait_s)
            return (result[0], later(result[0], result[1], wait_s)) if hidden else result

        return kernel

    for name in RINGS:
        library.impl(name, slowed(name), key, with_keyset=True)
    register_optimizer_step_post_hook(account)
    return library


def slow_blocks(seconds: float) -> None:
    from torch.nn.modules.module import register_module_forward_hook

    from orchestrator.workloads.models.decoder import Block

    def sleep(module: Any, _: Any, output: Any) -> None:
        if isinstance(module, Block) and output.requires_grad:
            time.sleep(seconds)
            output.register_hook(lambda _: time.sleep(2 * seconds))

    register_module_forward_hook(sleep)


if "WORLD_SIZE" in os.environ and "BLOCK_MS" in os.environ:
    slow_blocks(float(os.environ["BLOCK_MS"]) / 1e3)
if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "SLOW_NETWORK" in os.environ:
    bandwidth, latency, manner = os.environ["SLOW_NETWORK"].split()
    LIBRARY = install(float(bandwidth), float(latency), manner == "overlaps")
