"""Gives each step its own batches from a model's stream, and counts what they held."""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executors.registry import executor_of
from ...measure.inputs import BatchCount, mean_counts, scaled_flops
from ...measure.loop import CLOCKS, Step
from ...results.records import RankResult
from ...workloads.base import Batch, Model, WorkloadError
from ...workloads.usercalls import tensors_in
from .build import count_batch
from .count_flops import step_flops
from .phases import Passes


class _Fetch(NamedTuple):
    start: Any
    end: Any
    counts: list[BatchCount]


class Feed:
    """Without a stream it does nothing. FLOPs were counted on a micro-batch of `counted_size`."""

    def __init__(self, model: Model, passes: Passes, counted_size: int | None = None) -> None:
        self._counted_size = counted_size and counted_size * len(passes.batches)
        # The first batches must be free to go.
        self._model, self._passes, self._case = replace(model, batches=()), passes, passes.case
        self._clock, self._first, self._needed = CLOCKS[self._case.device], True, True
        self._fetches: deque[_Fetch] = deque(maxlen=self._case.steps)
        self._taken = len(passes.batches)

    def around(self, step: Step) -> Step:
        if self._model.stream is None:
            return step

        def prepare() -> None:
            self._fetch()
            assert step.prepare is not None
            step.prepare()

        def run() -> Tensor | None:
            self._fetch()
            return step.run()

        # There the forward, which needs the batch, is not part of the step.
        return (
            replace(step, prepare=prepare)
            if self._case.phase == "backward"
            else replace(step, run=run)
        )

    def counted(self, result: RankResult) -> RankResult:
        """`result`, which has the counts of the first step, with those of the timed ones.

        Later steps only look closer, and reuse the last batches if the stream runs out.
        """
        self._needed, fetches, flops_at = False, self._fetches, self._model.flops_at
        if not fetches:
            return result
        samples, tokens, positions, size = mean_counts([fetch.counts for fetch in fetches])
        if flops_at is None:
            flops, notices = scaled_flops(result.flops_per_step, self._counted_size, size)
        else:
            counts = (count for fetch in fetches for count in fetch.counts)
            lengths = (int(count.tokens or 0) // (count.samples or 1) for count in counts)
            flops, notices = (
                round(fmean(step_flops(flops_at(n), self._case) or 0 for n in lengths)),
                [],
            )
        waits = [self._clock.between_ms(fetch.start, fetch.end) for fetch in fetches]
        return result.warned(*notices).replace(
            data_wait_ms=None if self._case.phase == "backward" else waits,
            samples_per_step=samples,
            tokens_per_step=tokens,
            positions_per_step=positions,
            flops_per_step=flops,
        )

    def close(self) -> None:
        """Ends a DataLoader's workers."""
        if self._model.stream is not None:
            self._model.stream.close()

    def _fetch(self) -> None:
        parallel, stream = self._passes.parallel, self._model.stream
        assert stream is not None
        if self._first:
            self._first = False
            return
        start = self._clock.mark()
        batches = list(itertools.islice(stream, len(parallel.batches)))
        end = self._clock.mark()
        self._taken += len(batches)
        if len(batches) < len(parallel.batches):
            if not self._needed:
                return
            steps = 1 + (self._case.warmup or 0) + (self._case.steps or 0)
            raise WorkloadError(
                f"The batches ran out after {self._taken}, and {steps * len(parallel.batches)} are "
                "needed. Return something that can start over, such as a DataLoader, or lower steps"
            )
        counts = [count_batch(self._model, self._case, batch) for batch in batches]
        self._fetches.append(_Fetch(start, end, counts))
        batches = list(map(parallel.own_share, batches))
        if executor_of(self._case).captures_step:
            _copy(batches, parallel.batches)
            batches = list(parallel.batches)
        parallel.batches[:] = batches
        if parallel.pipeline is not None:
            parallel.pipeline.take(batches)


@torch.no_grad()
def _copy(batches: Sequence[Batch], captured: Sequence[Batch]) -> None:
    """A CUDA graph reads the tensors that it was captured with."""
    new, old = ([t for batch in own for t in tensors_in(batch)] for own in (batches, captured))
    shapes, fixed = ([list(tensor.shape) for tensor in own] for own in (new, old))
    if shapes != fixed:
        raise WorkloadError(
            f"A CUDA graph needs batches of one shape, and {shapes} followed {fixed}. Pad them, "
            "and give a DataLoader drop_last=True"
        )
    for target, source in zip(old, new, strict=True):
        target.copy_(source)
