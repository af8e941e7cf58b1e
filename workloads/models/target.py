"""A model that Hydra instantiates from its `_target_`."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn

from ...torch_internals import tree_leaves
from ..base import BuildRequest, Model, WorkloadError
from ..usercalls import seed_everything
from ..userfiles import import_from_here
from .file import adopt
from .specs import TargetSpec


def build(spec: TargetSpec, request: BuildRequest) -> Model:
    import_from_here()
    seed_everything(request.seed)
    made = instantiate(spec.module, _convert_="all")
    if spec.inputs is not None:
        made = made, _inputs(spec.inputs)
    elif isinstance(made, nn.Module):
        raise WorkloadError(
            f"{spec.title} needs inputs, such as model.inputs._target_=torch.randn "
            "'model.inputs._args_=[8,512]'"
        )
    return adopt(made, spec.title, request, rows=None, blocks=spec.blocks)


def _inputs(node: Any) -> Any:
    try:
        return instantiate({"inputs": node}, _convert_="all")["inputs"]
    except InstantiationException as error:
        if "auto" not in tree_leaves(node):
            raise
        raise WorkloadError(
            "model.inputs holds `auto`. Set the batch_size or seq_len that it interpolates"
        ) from error
