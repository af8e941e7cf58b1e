"""Puts the ranks of a job on a slow ring. forecast_error.py has Python import this at start-up.

SLOW_NETWORK holds the bandwidth in GB/s, a hop's latency in microseconds, and `blocks` or
`overlaps`. The delays are worked out step by step, and share no code with the forecast.
After each step of the optimizer, a rank prints the sum of its delays since the last.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

# For each operator: the argument with the whole buffer, and how often the data goes round.
RINGS = {"allreduce_": (0, 2), "_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1)}
RINGS |= {"allgather_into_tensor_coalesced_": (0, 1), "reduce_scatter_tensor_coalesced_": (1, 1)}
PAIRS = ("send", "recv_")


def install(gb_per_s: float, latency_us: float, overlaps: bool) -> Any:
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    private: Any = torch._C
    library, key, free_at = torch.library.Library("c10d", "IMPL"), "ADInplaceOrView", [0.0]
    delays_s: list[float] = []

    def account(*_: Any) -> None:
        print(f"delayed by {sum(delays_s) * 1e3} ms")
        delays_s.clear()

    def delay_s(name: str, args: tuple[Any, ...]) -> float:
        place, rounds = RINGS.get(name, (0, 0))
        tensors = args[place] if isinstance(args[place], list) else [args[place]]
        ranks = dist.ProcessGroup.unbox(args[1 if name in (*PAIRS, "allreduce_") else 2]).size()
        size = sum(tensor.nbytes for tensor in tensors)
        hops, chunk = (1, size) if name in PAIRS else (rounds * (ranks - 1), size / ranks)
        return hops * (latency_us / 1e6 + chunk / gb_per_s / 1e9)

    def later(tensors: list[Any], work: Any, wait_s: float) -> Any:
        future: torch.futures.Future[Any] = torch.futures.Future()
        free_at[0] = done_at = max(free_at[0], time.monotonic()) + wait_s

        def finish() -> None:
            dist.Work.unbox(work).wait()
            time.sleep(max(0.0, done_at - time.monotonic()))
            future.set_result(tensors)

        threading.Thread(target=finish).start()
        return private._distributed_c10d._create_work_from_future(future).boxed()

    def slowed(name: str) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any) -> Any:
            hidden, wait_s = overlaps and name == "allreduce_", delay_s(name, args)
            delays_s.append(wait_s)
            time.sleep(0.0 if hidden else wait_s)
            rest = keys.remove(getattr(private.DispatchKey, key))
            result = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed(rest, *args)
            return (result[0], later(*result[:2], wait_s)) if hidden else result  # type: ignore[call-arg]

        return kernel

    for name in (*RINGS, *PAIRS):
        library.impl(name, slowed(name), key, with_keyset=True)
    register_optimizer_step_post_hook(account)
    return library


if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "SLOW_NETWORK" in os.environ:
    bandwidth, latency, manner = os.environ["SLOW_NETWORK"].split()
    LIBRARY = install(float(bandwidth), float(latency), manner == "overlaps")
