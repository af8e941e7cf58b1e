"""Tensor parallelism for a model of Transformers or of the user, by its own `tp_plan`."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from ..workloads.base import WorkloadError

_GATHERING = partial(ColwiseParallel, output_layouts=Replicate())
_SPLITTING = partial(RowwiseParallel, input_layouts=Replicate())
# By the names that Transformers gives them.
STYLES: Mapping[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": partial(RowwiseParallel, input_layouts=Shard(-1)),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _GATHERING),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), _SPLITTING),
}
# A norm of each head, which a rank applies to its own heads.
SUMMED = "replicated_with_grad_allreduce"


def apply_plan(module: nn.Module, mesh: DeviceMesh) -> list[str]:
    """Returns the weights whose gradients the ranks have to add up."""
    name, plan = type(module).__name__, getattr(module, "tp_plan", None)
    if not isinstance(plan, Mapping) or not plan:
        raise WorkloadError(
            f"strategy.tensor needs a plan, and {name} has no `tp_plan`: a dict from the names of "
            "its layers to styles, such as {'*.up': 'colwise', '*.down': 'rowwise'}"
        )
    layers = dict(module.named_modules())
    chosen = {
        path: style for key, style in plan.items() for path in layers if fnmatchcase(path, key)
    }
    for key in plan if not hasattr(module, "_tp_plan") else ():
        if not any(fnmatchcase(path, key) for path in layers):
            raise WorkloadError(f"'{key}' in the tp_plan of {name} matches no layer")
    ties: dict[int, list[tuple[str, nn.Module]]] = {}
    for path, layer in layers.items():
        if isinstance(weight := getattr(layer, "weight", None), nn.Parameter):
            ties.setdefault(id(weight), []).append((path, layer))
    for tied in ties.values():
        # A head that is split by columns splits the table that it is tied to by rows.
        if any(path in chosen for path, _ in tied):
            chosen |= {p: "embedding_rowwise" for p, own in tied if isinstance(own, nn.Embedding)}
    for path, style in chosen.items():
        if style != SUMMED:
            parallelize_module(
                layers[path],
                mesh,
                _style(style, path, layers[path], mesh.size()),
                src_data_rank=None,
            )
    for (_, first), *others in ties.values():
        for _, other in others:
            other.weight = first.weight
    norms = (path for path, style in chosen.items() if style == SUMMED)
    return [own for path in norms for own, _ in layers[path].named_parameters(path)]


def _style(style: Any, path: str, layer: nn.Module, ranks: int) -> ParallelStyle:
    if isinstance(style, ParallelStyle):
        return style
    if (
        not isinstance(style, str)
        or style not in STYLES
        or not isinstance(layer, nn.Linear | nn.Embedding)
    ):
        raise WorkloadError(
            f"The tp_plan has the style {style} for {path}, a {type(layer).__name__}. Only "
            f"{', '.join(STYLES)} are known, for nn.Linear and nn.Embedding"
        )
    if style in ("colwise", "rowwise") and (size := layer.weight.shape[style == "rowwise"]) % ranks:
        raise WorkloadError(
            f"strategy.tensor={ranks} does not divide the {size} features of {path}"
        )
    return STYLES[style]()
