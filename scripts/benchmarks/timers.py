"""Compares the default kernel time with an independent CUPTI reading and with do_bench, on a GPU.

    python scripts/benchmarks/timers.py

Exit status 1 means that a case is off by more than both 5% and 0.3 µs.
"""

import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

import orchestrator

CALLS, REPEATS = 20, 3


@triton.jit
def add_kernel(x, y, out, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


def triton_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)
    return out


def tiny_adds(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for _ in range(100):
        x = x + y
    return x


def cases() -> Iterator[tuple[str, Callable[..., Any], tuple[torch.Tensor, ...]]]:
    def normal(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)

    stream = torch.cuda.Stream()

    def aside(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(stream):
            return a @ b

    for label, size in (("1K", 2**10), ("4M", 2**22), ("128M", 2**27)):
        yield f"add, {label}", torch.add, normal((size,), (size,))
    yield "Triton add, 4M", triton_add, normal((2**22,), (2**22,))
    yield (
        "rms_norm 2048x4096",
        lambda x, w: F.rms_norm(x, (4096,), w),
        normal((2048, 4096), (4096,)),
    )
    for size in (1024, 4096):
        yield f"mm {size}^3", torch.mm, normal((size, size), (size, size))
    yield "100 tiny adds", tiny_adds, normal((1024,), (1024,))
    yield "mm 4096^3, side stream", aside, normal((4096, 4096), (4096, 4096))


def independent_us(call: Callable[[], Any]) -> float:
    """torch.profiler's public events, told apart from the flush by counting them."""
    buffer = torch.empty(2**28, dtype=torch.int8, device="cuda")

    def durations(flush: bool, run: bool) -> list[tuple[str, float]]:
        with profile(activities=[ProfilerActivity.CUDA]) as recording:
            for _ in range(CALLS):
                if flush:
                    buffer.fill_(1)
                    buffer.view(torch.int32).amax()
                torch.cuda.synchronize()
                if run:
                    call()
                torch.cuda.synchronize()
        events = sorted(recording.events(), key=lambda event: event.time_range.start)
        return [(e.name, e.device_time) for e in events if e.device_type.name == "CUDA"]

    flush_events = len(durations(flush=True, run=False)) // CALLS
    events = durations(flush=True, run=True)
    each = len(events) // CALLS
    calls = (events[start + flush_events : start + each] for start in range(0, len(events), each))
    return statistics.median(sum(us for _, us in kernels) for kernels in calls)


def main() -> int:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; medians in us, cold cache")
    print(f"{'':24}{'product':>9}{'CUPTI':>9}{'off':>8}{'do_bench':>10}{'events':>9}{'graph':>9}")
    missed = False
    for label, function, args in cases():

        def product_us(timer: str, function: Any = function, args: Any = args) -> float:
            return 1e3 * orchestrator.bench(function, args, timer=timer)["step_ms_median"].item()

        call = functools.partial(function, *args)
        pairs = [(product_us("auto"), independent_us(call)) for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        off = abs(ours - theirs) > max(0.05 * theirs, 0.3)
        others = (
            1e3 * do_bench(call, return_mode="median"),
            product_us("events"),
            product_us("graph"),
        )
        print(
            f"{label:24}{ours:9.2f}{theirs:9.2f}{ours / theirs - 1:+8.1%}{others[0]:10.2f}"
            f"{others[1]:9.2f}{others[2]:9.2f}{'  MISSED' * off}",
            flush=True,
        )
        missed |= off
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
