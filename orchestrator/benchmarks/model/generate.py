"""phase=generate: one step is one request, a prefill and then greedy decoding."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...executors.cuda_graphs import captured
from ...executors.registry import executor_of
from ...measure.loop import CLOCKS, Step
from ...parallel import precision
from ...parallel.mesh import World
from ...parallel.strategies import layout_of
from ...results.case import Case
from ...results.records import RankResult
from ...results.warnings import warning
from ...workloads.base import DecodeRequest
from .parallelise import Parallel


class Generation:
    """The host never waits for a token. `on_logits` gets those of the first request.

    That request continues with fixed tokens, so that rounding cannot send two executors that are
    being compared down different paths.
    """

    def __init__(
        self, parallel: Parallel, case: Case, world: World, on_logits: Callable[[Any], Any]
    ) -> None:
        assert parallel.decoding and case.batch_size and case.seq_len and case.new_tokens
        self._parallel, self._case, self._on_logits = parallel, case, on_logits
        self._prompt, self._new, executor = case.seq_len, case.new_tokens, executor_of(case)
        request = DecodeRequest(
            device=world.device,
            dtype=getattr(torch, case.dtype),
            rows=case.batch_size,
            length=self._prompt + self._new,
            new_tokens=self._new,
            tensor_ranks=layout_of(case).tensor,
            static=executor.captures_step or executor.compiler is not None,
            captured=executor.captures_step,
        )
        self._decoding, self._clock = parallel.decoding(request), CLOCKS[case.device]
        self._tokens = torch.zeros(case.batch_size, 1, dtype=torch.long, device=world.device)
        self._marks: deque[list[Any]] = deque(maxlen=case.steps)
        self._generated, self._cache_bytes = list[Tensor](), list[int]()
        passes = [Step(self._prefill), Step(self._decode)]
        if executor.captures_step:
            warm_ups: list[Callable[[], AbstractContextManager[None]]] = [
                self._prefilled,
                nullcontext,
            ]
            passes = list(map(captured, passes, warm_ups))
        self._passes = [passes[0].run, *[passes[1].run] * (self._new - 1)]
        # A request finds the device idle, or the last one would hide the host's part of a prefill.
        self.step = Step(self._run, world.barrier)

    def measured(self, result: RankResult) -> RankResult:
        """With what the last steps have shown."""
        between, weights = self._clock.between_ms, self._decoding.weight_bytes
        spans = [list(itertools.starmap(between, itertools.pairwise(own))) for own in self._marks]
        if weights is None:
            text = (
                "Decode's bandwidth is not given: the experts that a token reads are not counted."
            )
            result = result.warned(warning("bandwidth_unknown", text))
        return result.replace(
            first_token_ms=[own[0] for own in spans],
            token_ms=[ms for own in spans for ms in own[1:]],
            generated=torch.cat(self._generated).tolist(),
            kv_cache_bytes=self._cache_bytes[-1],
            bytes_per_token=None if weights is None else weights + sum(self._cache_bytes) // 2,
            tokens_per_step=len(self._tokens) * self._new,
            positions_per_step=None,
            flops_per_step=None,
        )

    def _run(self) -> None:
        first, marks, self._generated = not self._cache_bytes, [self._clock.mark()], []
        ends = []
        for number, run in enumerate(self._passes):
            logits: Any = run()
            self._generated.append(self._tokens[0].clone())
            marks.append(self._clock.mark())
            if first:
                self._tokens.fill_(number % logits.shape[-1])
            if first and number in (0, self._new - 1):
                self._cache_bytes.append(self._decoding.cache_bytes(self._prompt + number))
                ends.append(logits.clone())
        self._marks.append(marks)
        if first:
            self._on_logits(ends)

    def _prefill(self) -> Tensor:
        return self._choose(self._decoding.prefill(self._call, self._parallel.batches[0]))

    def _decode(self) -> Tensor:
        return self._choose(self._decoding.decode(self._call, self._tokens))

    def _choose(self, logits: Tensor) -> Tensor:
        self._tokens.copy_(logits.argmax(-1, keepdim=True))
        return logits

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if self._parallel.hooks.before_call is not None:
            self._parallel.hooks.before_call()
        with torch.no_grad(), precision.autocast(self._case):
            return self._parallel.module(*args, **kwargs)

    @contextmanager
    def _prefilled(self) -> Iterator[None]:
        """A cache may be made in the first prefill, so that the second one compiles again."""
        self._prefill()
        yield
