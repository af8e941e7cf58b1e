"""Shows what measuring costs a training script on one GPU: time, synchronisations and graphs.

    python scripts/benchmarks/script_overhead.py [--loops compiled short small] [--pairs 12]

`compiled` is GPT-2 124M under torch.compile. The others are eager and take about 5 ms. `short` has
one layer, and its GPU sets the pace. `small` has three and a tiny batch, so its host does, and
every microsecond of a hook counts. Blocks of steps with and without `orchestrator.track`, whose
hooks are those of `script=`, alternate in one process and are timed by the loop's own clock. Exit
status 1 means that a target was missed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

import orchestrator
from orchestrator import torch_internals

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from scripts.benchmarks.bare_loop import VOCAB, Gpt

WARMUP = 3


class Loop(NamedTuple):
    layers: int
    batch: tuple[int, int]
    compiled: bool
    steps: int
    target: float


LOOPS = {
    "compiled": Loop(12, (16, 1024), True, 20, 0.005),
    "short": Loop(1, (4, 1024), False, 40, 0.02),
    "small": Loop(3, (2, 128), False, 40, 0.02),
}


def trainer(loop: Loop) -> Callable[[int], None]:
    with torch.device("cuda"):
        model, pairs = Gpt(), [tuple(torch.randint(VOCAB, (2, *loop.batch))) for _ in range(8)]
    del model.layers[loop.layers :]
    call = torch.compile(model) if loop.compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batches = iter(DataLoader(pairs, None, sampler=itertools.cycle(range(8))))  # type: ignore

    def train(steps: int) -> None:
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = call(*next(batches))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


@contextmanager
def tracked(reported_ms: list[float]) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as out:
        with orchestrator.track(out, warmup=WARMUP):
            yield
        record = json.loads(Path(out, "results.jsonl").read_text())
    reported_ms.append(record["summary"]["step_ms_median"])


def compare(name: str, pairs: int) -> bool:
    loop, reported = LOOPS[name], list[float]()
    train = trainer(loop)

    @contextmanager
    def warm(measured: bool) -> Iterator[None]:
        with tracked(reported) if measured else nullcontext():
            train(WARMUP + 2)
            torch.cuda.synchronize()
            yield

    def step_ms(measured: bool) -> float:
        with warm(measured):
            began = time.perf_counter()
            train(loop.steps)
            torch.cuda.synchronize()
            return (time.perf_counter() - began) * 1e3 / loop.steps

    def counts(measured: bool) -> tuple[int, ...]:
        torch_internals.reset_compiler()
        with warm(measured), profile(activities=[ProfilerActivity.CUDA]) as trace:
            train(5)
        waits = sum("Synchronize" in event.name for event in trace.events())
        compiled = torch_internals.compiler_counts()
        return waits, compiled.graphs, compiled.graph_breaks, compiled.recompiles

    train(20)
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(pairs):
        for measured in (False, True) if number % 2 else (True, False):
            times[measured].append(step_ms(measured))
    ratios = [ours / bare - 1 for bare, ours in zip(times[False], times[True], strict=True)]
    low, slower, high = statistics.quantiles(ratios)
    our_ms = statistics.median(reported)
    alone, with_hooks = counts(False), counts(True)
    met = slower <= loop.target and alone == with_hooks
    print(
        f"{name} on {torch.cuda.get_device_name()}, torch {torch.__version__}: "
        f"{'met' if met else 'MISSED'}\n"
        f"  step {statistics.median(times[True]):.3f} ms against "
        f"{statistics.median(times[False]):.3f} alone, {slower:+.2%} "
        f"(median of {pairs} pairs, quartiles {low:+.2%} and {high:+.2%})\n"
        f"  the records say {our_ms:.3f} ms\n"
        f"  synchronisations, graphs, graph breaks, recompiles: {with_hooks} against {alone}",
        flush=True,
    )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loops", nargs="+", choices=list(LOOPS), default=list(LOOPS))
    parser.add_argument("--pairs", type=int, default=12)
    options = parser.parse_args()
    verdicts = [compare(name, options.pairs) for name in options.loops]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
