"""executor.tune_matmuls: autotuned cuBLASLt algorithms, on top of any executor."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..results.warnings import warning
from ..workloads.kernels import matmuls
from .base import Hooks

_IDLE = warning(
    "no_tuned_matmul",
    "executor.tune_matmuls found no faster algorithm. It takes bfloat16 and float16 matmuls of "
    f"{matmuls.LEAST_FLOPS / 1e9:.0f} GFLOP or more, unless deterministic algorithms are on.",
)


def with_tuned_matmuls(base: Hooks) -> Hooks:
    tuners = list[matmuls.Tuner]()

    @contextmanager
    def context() -> Iterator[None]:
        with base.context(), matmuls.tuning() as tuner:
            tuners.append(tuner)
            yield

    def after_first_step() -> None:
        # A new shape must not start tuning inside a timed step.
        tuners[-1].learns = False
        if base.after_first_step is not None:
            base.after_first_step()

    def changed() -> int:
        return sum(algorithm is not None for algorithm in tuners[-1].chosen.values())

    return replace(
        base,
        context=context,
        after_first_step=after_first_step,
        builds_kernels=True,
        stats=lambda: base.stats() | {"tuned_matmuls": changed()},
        warnings=lambda: base.warnings() + ([] if changed() else [_IDLE]),
    )
