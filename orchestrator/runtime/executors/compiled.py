"""torch.compile, on the whole model or block by block."""

from typing import Any

import torch
from torch import nn

from ...plan.execschema import Compile
from ...workloads.base import Model
from .. import internals
from .base import Executor


def compiled(options: Compile, backend: Any = None) -> Executor:
    """`backend` stands in for the one that `options` names."""

    def compile_one(function: Any) -> Any:
        mode = None if options.mode == "default" else options.mode
        return torch.compile(
            function, backend=backend or options.backend, mode=mode, fullgraph=options.fullgraph
        )

    eager_blocks: set[nn.Module] = set()

    def rewrite(model: Model) -> None:
        # Blocks of different shapes each count as a recompile of the forward that they share.
        internals.allow_more_compiles(len(model.structure.blocks))
        for block in model.structure.blocks:
            _witness(block, eager_blocks)

    def compile_block(block: nn.Module) -> None:
        block.forward = compile_one(block.forward)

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
        model=compile_one if options.scope == "model" else None,
        before_call=torch.compiler.cudagraph_mark_step_begin
        if options.has_own_cuda_graphs
        else None,
        reuses_outputs=options.has_own_cuda_graphs,
        uses_dynamo=True,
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
