"""A model from the user's own file."""

from typing import Any

from torch import nn

from ..base import Batch, BuildRequest, Model, Structure, WorkloadError
from ..usercalls import as_batch, call_with_named, placed, seed_everything
from ..userfiles import load_function, locate
from .blocks import find_blocks
from .specs import FileSpec
from .weights import cast_floating


def build(spec: FileSpec, request: BuildRequest) -> Model:
    """Calls the user's function once. Its weights are kept, and its inputs serve every step."""
    name, make = locate(spec.path)[1], load_function(spec.path)
    sizes = (request.batch_size, request.seq_len)
    offered = {
        "device": request.device,
        "dtype": request.dtype,
        "shape": tuple(size for size in sizes if size is not None),
        "batch_size": request.batch_size,
        "seq_len": request.seq_len,
    }
    # The same seed on every rank: FSDP does not broadcast the weights, it only cuts them up.
    seed_everything(request.seed)
    made, named = call_with_named(make, offered)
    return adopt(
        made,
        name,
        request,
        # A function that takes `dtype` has made its own choices, such as norms left in float32.
        cast="dtype" not in named,
        blocks=spec.blocks,
        rows=request.batch_size if named & {"batch_size", "shape"} else None,
        seq_len=request.seq_len if named & {"seq_len", "shape"} else None,
    )


def adopt(
    made: Any,
    name: str,
    request: BuildRequest,
    *,
    rows: int | None,
    seq_len: int | None = None,
    cast: bool = True,
    blocks: str | None = None,
) -> Model:
    """`made` is the (module, inputs) that the function called `name` returned."""
    module, batch = _unpack(made, name)
    module.to(request.device)
    if cast:
        cast_floating((*module.parameters(), *module.buffers()), request.dtype)
    batch = placed(batch, request.device, request.dtype if cast else None)
    structure = Structure(find_blocks(module, blocks))
    return Model(module, (batch,) * request.micro_batches, structure, rows, seq_len)


def _unpack(made: Any, name: str) -> tuple[nn.Module, Batch]:
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        got = type(made).__name__
        if isinstance(made, tuple | list):
            got = f"({', '.join(type(item).__name__ for item in made)})"
        raise WorkloadError(f"{name}() must return (module, inputs), but it returned {got}")
    module, inputs = made
    if any(parameter.is_meta for parameter in module.parameters()):
        raise WorkloadError(f"{name}() left weights on the meta device; give them values")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise WorkloadError(f"{name}() left lazy layers without a shape; call the module once")
    return module, as_batch(inputs, name)
