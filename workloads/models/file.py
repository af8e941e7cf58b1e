"""A model from the user's own file."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..base import BuildRequest, Model, Structure, WorkloadError
from ..usercalls import as_batch, call_with_named, placed, seed_everything
from ..userfiles import load_function, locate
from .blocks import find_blocks
from .specs import FileSpec
from .weights import cast_floating


def build(spec: FileSpec, request: BuildRequest) -> Model:
    """Calls the user's function once. Its weights are kept."""
    name, make = locate(spec.path)[1], load_function(spec.path)
    sizes = (request.batch_size, request.seq_len)
    offered = {
        "device": request.device,
        "dtype": request.dtype,
        "shape": tuple(size for size in sizes if size is not None),
        "batch_size": request.batch_size,
        "seq_len": request.seq_len,
        "data_rank": request.rank,
        "data_ranks": request.ranks,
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
    module, inputs = _unpack(made, name)
    module.to(request.device)
    if cast:
        cast_floating((*module.parameters(), *module.buffers()), request.dtype)
    place = partial(placed, device=request.device, dtype=request.dtype if cast else None)
    structure = Structure(find_blocks(module, blocks))
    if isinstance(inputs, Mapping | tuple | list | Tensor | str) or not isinstance(
        inputs, Iterable
    ):
        batches = (place(as_batch(inputs, name)),) * request.micro_batches
        return Model(module, batches, structure, rows, seq_len)
    # A loader that shuffles then gives each rank other samples, and the same ones in every launch.
    seed_everything(request.data_seed)
    stream = (place(as_batch(item, name)) for item in _epochs(inputs))
    batches = tuple(itertools.islice(stream, request.micro_batches))
    if len(batches) < request.micro_batches:
        raise WorkloadError(f"The batches from {name}() ran out before the first step")
    return Model(module, batches, structure, rows, seq_len, stream=stream)


def _epochs(batches: Iterable[Any]) -> Iterator[Any]:
    """Starts over for as long as that gives more."""
    for epoch in itertools.count():
        if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        count = 0
        for batch in batches:
            count += 1
            yield batch
        if not count:
            return


def _unpack(made: Any, name: str) -> tuple[nn.Module, Any]:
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
    return module, inputs
