"""Executors: hooks that change how a model runs, whatever the strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..plan.schema import Compile
from ..records.case import Case


@dataclass(frozen=True)
class Executor:
    """`block` changes a block in place, `model` wraps the whole, `before_call` precedes a call."""

    block: Callable[[nn.Module], None] | None = None
    model: Callable[[nn.Module], nn.Module] | None = None
    before_call: Callable[[], None] | None = None
    # Its outputs, gradients among them, are overwritten by the next call.
    reuses_outputs: bool = False


def make_executor(case: Case) -> Executor:
    if case.executor == Compile.name:
        return _compile(Compile(**case.executor_args))
    return Executor()


def _compile(options: Compile) -> Executor:
    def compiled(function: Any) -> Any:
        mode = None if options.mode == "default" else options.mode
        return torch.compile(
            function, backend=options.backend, mode=mode, fullgraph=options.fullgraph
        )

    def compile_block(block: nn.Module) -> None:
        inner = block.forward

        # torch.compile would skip the forward of torch's own layers, but not a caller of it.
        def forward(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        block.forward = compiled(forward)

    return Executor(
        block=compile_block if options.scope == "block" else None,
        model=compiled if options.scope == "model" else None,
        before_call=torch.compiler.cudagraph_mark_step_begin if options.uses_cuda_graphs else None,
        reuses_outputs=options.uses_cuda_graphs,
    )
