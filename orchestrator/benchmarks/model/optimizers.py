"""Makes a case's optimizer."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import suggest
from ...executors.registry import executor_of
from ...parallel.dtensors import by_mesh
from ...parallel.sharded_optimizer import StandInOptimizer
from ...parallel.strategies import strategy_of
from ...results.case import Case
from ...results.warnings import Notice, warning
from ...settings.training import PRECISIONS
from ...workloads.base import WorkloadError
from ...workloads.ops.optimizers import implementation, optimizer_class
from ...workloads.userfiles import import_from_here
from .parallelise import Parallel

# Of the weights in blocks. Beyond it, AdamW does so much of Muon's work that the time says little.
STACKED_SHARE = 0.05


class Together(Optimizer):
    """Optimizers for different weights, as one."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.step()


def make_optimizer(parallel: Parallel, case: Case) -> Optimizer:
    weights = [weight for weight in parallel.module.parameters() if weight.requires_grad]
    if not weights:
        raise WorkloadError("The model has no trainable parameters. Use phase=inference.")
    make = partial(_optimizer, parallel, case)
    sharded, master = strategy_of(case).shards_optimizer, PRECISIONS[case.precision].master
    if sharded or master:
        return StandInOptimizer(weights, make, sharded, master)
    return make({weight: weight for weight in weights})


def _optimizer(parallel: Parallel, case: Case, updated: dict[Tensor, Tensor]) -> Optimizer:
    """Each tensor to update comes with the weight that it stands for."""
    weights = list(updated)
    name, arguments = str(case.optimizer), {"lr": case.lr} | (case.optimizer_args or {})
    if "." in name:
        import_from_here()
        return instantiate(arguments | {"_target_": name, "_partial_": True}, _convert_="all")(
            _groups(weights)
        )
    if name == "adamw8bit":
        from torchao.optim import AdamW8bit

        return _made(AdamW8bit, weights, arguments)
    choice = implementation(str(case.optimizer_impl))
    if executor_of(case).captures_step and name != "sgd":
        choice = {**choice, "capturable": True}
    if name != "muon":
        return _made(parallel.hooks.optimizer or optimizer_class(name), weights, arguments | choice)
    hidden = {weight for weight in _hidden(parallel) if weight.ndim == 2}
    matrices = [own for own in weights if updated[own] in hidden]
    if not matrices and parallel.pipeline is None:
        raise WorkloadError("The model has no trainable hidden matrices for Muon to update.")
    parts = [_made(torch.optim.Muon, matrices, arguments)] if matrices else []
    if rest := [own for own in weights if updated[own] not in hidden]:
        parts.append(_made(torch.optim.AdamW, rest, {"lr": case.lr} | choice))
    return Together(*parts) if len(parts) > 1 else parts[0]


def optimizer_warnings(parallel: Parallel, case: Case) -> Iterator[Notice]:
    if strategy_of(case).shards_optimizer and "." in (case.optimizer or ""):
        text = f"strategy=zero1 gave {case.optimizer} flat pieces of the weights, without shapes."
        yield warning("flat_weights", text)
    sizes = [(w.numel(), w.ndim) for w in _hidden(parallel)] if case.optimizer == "muon" else []
    share = sum(size for size, dims in sizes if dims > 2) / (sum(size for size, _ in sizes) or 1)
    if share > STACKED_SHARE:
        text = (
            f"torch's Muon takes only matrices, so AdamW updates the experts or convolutions, "
            f"which are {share:.0%} of the hidden weights."
        )
        yield warning("muon_partial", text, share=share)


def _hidden(parallel: Parallel) -> Iterator[nn.Parameter]:
    """The weights of the blocks, or else all but embeddings. A pipeline's end may have none."""
    roots = parallel.blocks if parallel.blocks or parallel.pipeline else (parallel.module,)
    owners = [own for root in roots for own in root.modules()]
    for own in dict.fromkeys(owners):
        if not isinstance(own, nn.Embedding):
            yield from own.parameters(recurse=False)


def _groups(weights: Iterable[Tensor]) -> list[Any]:
    groups = by_mesh(weights)
    return groups[0] if len(groups) == 1 else [{"params": group} for group in groups]


def _made(
    kind: Callable[..., Optimizer], weights: Iterable[Any], arguments: dict[str, Any]
) -> Optimizer:
    taken = inspect.signature(kind).parameters
    for key in arguments.keys() - taken.keys() if isinstance(kind, type) else ():
        offered = [own for own in taken if own not in ("params", "foreach", "fused")]
        raise WorkloadError(f"optimizer.{key} is unknown. {suggest(key, offered)}")
    return kind(
        _groups(weights),
        **{k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()},
    )
