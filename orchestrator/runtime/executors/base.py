"""The hooks of an executor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...workloads.base import Model
from ..world import World


@dataclass(frozen=True)
class Executor:
    """Each hook is optional."""

    # Changes the plain model in place, before anything else does.
    rewrite: Callable[[Model], None] | None = None
    # Changes a block in place, after checkpointing.
    block: Callable[[nn.Module], None] | None = None
    # Wraps the module, or for a stage of a pipeline its forward.
    model: Callable[[Any], Any] | None = None
    # Its own data parallelism, in place of the strategy's and of `model`. It also materialises.
    distribute: Callable[[Model, World], nn.Module] | None = None
    # Takes the place of the optimizer's class.
    optimizer: Callable[..., Optimizer] | None = None
    # Around all steps. When it ends, nothing of the executor is left in the process.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    before_call: Callable[[], None] | None = None
    after_first_step: Callable[[], None] | None = None
    # Its outputs, gradients among them, are overwritten by the next call.
    reuses_outputs: bool = False
    uses_dynamo: bool = False
    # Its first step compiles or tunes kernels that torch does not tell of, and is no hang.
    builds_kernels: bool = False
    # Asked after the last step: what it did, and where that is less than its name says.
    stats: Callable[[], dict[str, Any]] = dict
    warnings: Callable[[], list[str]] = list
