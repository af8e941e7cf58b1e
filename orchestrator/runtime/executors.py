"""Executors: hooks that change how a model runs, whatever the strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..plan.schema import Compile
from ..records.case import Case
from ..workloads.base import Model
from . import internals


@dataclass(frozen=True)
class Executor:
    """Each hook is optional."""

    # Changes the plain model in place, before anything else does.
    rewrite: Callable[[Model], None] | None = None
    # Changes a block in place, after checkpointing.
    block: Callable[[nn.Module], None] | None = None
    # Wraps the module, or for a stage of a pipeline its forward.
    model: Callable[[Any], Any] | None = None
    before_call: Callable[[], None] | None = None
    # Its outputs, gradients among them, are overwritten by the next call.
    reuses_outputs: bool = False
    # Asked after the last step: where it did less than its name says.
    warnings: Callable[[], list[str]] = list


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

    eager_blocks: set[nn.Module] = set()

    def rewrite(model: Model) -> None:
        # Blocks of different shapes each count as a recompile of the forward that they share.
        internals.allow_more_compiles(len(model.structure.blocks))
        for block in model.structure.blocks:
            _witness(block, eager_blocks)

    def compile_block(block: nn.Module) -> None:
        block.forward = compiled(block.forward)

    def warnings() -> list[str]:
        text = (
            f"{len(eager_blocks)} of the model's blocks ran outside compiled graphs, wholly or in "
            "part. TORCH_LOGS=graph_breaks puts the causes in the log."
        )
        return [text] if eager_blocks else []

    return Executor(
        rewrite=rewrite,
        warnings=warnings,
        block=compile_block if options.scope == "block" else None,
        model=compiled if options.scope == "model" else None,
        before_call=torch.compiler.cudagraph_mark_step_begin if options.uses_cuda_graphs else None,
        reuses_outputs=options.uses_cuda_graphs,
    )


def _witness(block: nn.Module, eager_blocks: set[nn.Module]) -> None:
    """Has the block note when it runs eagerly. Once traced, nothing is left of the note.

    It also gives Dynamo a frame to start from, which the forward of torch's own layers does not.
    """
    inner = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            eager_blocks.add(block)
        return inner(*args, **kwargs)

    block.forward = forward
