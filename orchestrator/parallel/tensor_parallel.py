"""Tensor parallelism as in Megatron and torchtitan, with sequence-parallel norms and loss."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from ..workloads.base import Splits

Initialise = Callable[[str, Tensor], None]


def split_tensors(module: nn.Module, splits: Splits, mesh: DeviceMesh, generates: bool) -> None:
    """Between blocks, each rank holds its part of the sequence, or in generation all of it."""
    holders: dict[int, list[nn.Module]] = {}
    for owner in module.modules():
        if isinstance(weight := getattr(owner, "weight", None), nn.Parameter):
            holders.setdefault(id(weight), []).append(owner)
    for path, owner in list(module.named_modules()):
        for pattern, role in splits.roles.items():
            if fnmatchcase(path, pattern):
                style = _generation_style(role) if generates else _style(role, splits.context)
                if style is not None:
                    parallelize_module(owner, mesh, style, src_data_rank=None)
    # Its output is a pending collective, and torch.compile drops the gradient of such an input.
    if (embedding := getattr(module, splits.entry[0], None)) is not None:
        embedding.register_forward_hook(lambda _, __, output: output.clone())
    for first, *others in holders.values():
        for other in others:
            other.weight = first.weight


def _style(role: str, context: int) -> ParallelStyle:
    rest = (None,) * context if role == "attention" else ()
    styles = {
        "tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "positions": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0)),
        "norm": SequenceParallel(),
        "head_norm": SequenceParallel(sequence_dim=1, use_local_output=True),
        "columns": ColwiseParallel(),
        "rows": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    return styles.get(role) or PrepareModuleInput(
        input_layouts=(Shard(1), *rest), desired_input_layouts=(Replicate(), *rest)
    )


def _generation_style(role: str) -> ParallelStyle | None:
    """One new token cannot be split, so the norms run whole on every rank."""
    return {
        **dict.fromkeys(("tokens", "positions"), RowwiseParallel(input_layouts=Replicate())),
        "columns": ColwiseParallel(),
        "rows": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }.get(role)


def local(output: Tensor) -> Tensor:
    """The loss, which every rank has whole, as a plain tensor."""
    return output.full_tensor() if isinstance(output, DTensor) else output


def own_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    plain: Any = tensor.detach()
    return plain.to_local() if isinstance(plain, DTensor) else plain


def sum_partial_gradients(module: nn.Module) -> None:
    """A norm has seen only its part of the sequence. FSDP sums that up; without it, this does.

    Left to the optimizer, torch 2.11's foreach kernels gave wrong weights.
    """
    for parameter in module.parameters():
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and any(p.is_partial() for p in gradient.placements):
            parameter.grad = gradient.redistribute(placements=parameter.placements)  # type: ignore[attr-defined]


def regrouped(initialise: Initialise, splits: Splits, ranks: int) -> Initialise:
    """Orders the rows of a fused weight so that each rank gets its heads of every part."""

    def fill(name: str, tensor: Tensor) -> None:
        initialise(name, tensor)
        if parts := splits.fused.get(name.split(".")[-2]):
            by_rank = tensor.unflatten(0, (parts, ranks, -1)).transpose(0, 1)
            tensor.copy_(by_rank.flatten(0, 2).clone())

    return fill
